"""What can go wrong with a reply."""

from __future__ import annotations

from dataclasses import dataclass

from hypothesis import strategies as st

from trio_commands._common.quantities import check_duration


@dataclass(frozen=True)
class Delay:
    """The reply comes `seconds` after its request, and holds back those behind it."""

    seconds: float

    def __post_init__(self) -> None:
        check_duration("seconds", self.seconds)


@dataclass(frozen=True)
class Drop:
    """The request is carried out, but its reply is lost."""


@dataclass(frozen=True)
class Split:
    """The first `at` bytes of the reply come at once, and the rest `seconds` later."""

    at: int
    seconds: float

    def __post_init__(self) -> None:
        check_duration("seconds", self.seconds)


@dataclass(frozen=True)
class Disconnect:
    """The request is carried out, and the device hangs up instead of replying."""


Fault = Delay | Drop | Split | Disconnect


def faults(*, max_seconds: float = 10) -> st.SearchStrategy[Fault | None]:
    """Any fault, or None. It shrinks towards None, and towards short delays."""
    check_duration("max_seconds", max_seconds)
    seconds = st.integers(1, 40).map(lambda fortieths: max_seconds * fortieths / 40)
    return st.one_of(
        st.none(),
        st.builds(Delay, seconds),
        st.builds(Drop),
        st.builds(Split, st.integers(1, 8), seconds),
        st.builds(Disconnect),
    )
