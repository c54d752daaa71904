"""Having Hypothesis call a trial. Trio has no public seed, but lets Hypothesis set it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import hypothesis
import trio
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st

# Hypothesis's own report is left out, since the bytes of a plan mean nothing to a reader.
_QUIET: dict[str, Any] = {
    "verbosity": Verbosity.quiet,
    "print_blob": False,
    "report_multiple_bugs": False,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}


def check_outside_trio(name: str) -> None:
    if trio.lowlevel.in_trio_run():
        raise RuntimeError(f"{name} starts its own Trio runs: call it from a plain test")


@hypothesis.seed(0)
@settings(max_examples=1, phases=[Phase.generate, Phase.shrink], **_QUIET)
@given(data=st.data())
def once(fn: Callable[[st.DataObject], None], data: st.DataObject) -> None:
    """Call `fn` with the simplest data that it takes, and always the same order of tasks."""
    fn(data)


def search(
    fn: Callable[[bytes, st.DataObject], None], size: int, name: str, runs: int, seed: int | None
) -> None:
    """Call `fn` with `size` bytes and an order of tasks. A failure's last call is its smallest."""

    def test(drawn: bytes, order: object, data: st.DataObject) -> None:
        fn(drawn, data)

    test.__name__ = re.sub(r"\W", "_", f"explore_{name}")  # The database files failures by this.
    phases = [phase for phase in settings().phases if phase is not Phase.explain]
    run = given(st.binary(min_size=size, max_size=size), st.random_module(), st.data())(test)
    run = settings(max_examples=runs, phases=phases, **_QUIET)(run)
    (run if seed is None else hypothesis.seed(seed)(run))()
