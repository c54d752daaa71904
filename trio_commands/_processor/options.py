"""The options of one command: how they are typed, checked and combined."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from math import inf, isfinite
from operator import attrgetter
from typing import TypedDict

from trio_commands._common.quantities import check_duration


class TurnOptions(TypedDict, total=False):
    name: str | None
    delay_before_next: float
    priority: float
    preempt: bool
    key: Hashable
    start_within: float
    time_limit: float


class CommandOptions(TurnOptions, total=False):
    """The keywords of `run` and `enqueue`, for typing a function that passes them on."""

    watchdog: float


@dataclass(slots=True)
class Options:
    """Every option's value. Commands that set none share their processor's, so never change one."""

    watchdog: float = inf
    delay_before_next: float = 0
    name: str | None = None
    priority: float = 0
    preempt: bool = False
    key: Hashable = None
    start_within: float = inf
    time_limit: float = inf

    def updated(self, given: Mapping[str, object]) -> Options:
        options = Options(*_values_of(self))
        for name, value in given.items():
            if name not in _CHECKS:
                raise TypeError(
                    f"unknown option {name!r}: the options are {', '.join(_CHECKS)}. "
                    "To pass a keyword to the function, use functools.partial"
                )
            setattr(options, name, _CHECKS[name](name, value))
        return options


NO_OPTIONS = Options()
_values_of = attrgetter(*(field.name for field in fields(Options)))


def check_name(name: str, value: object) -> object:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {value!r}")
    return value


def _check_priority(name: str, value: object) -> object:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}; to go first, use preempt=True")
    return value


def _check_flag(name: str, value: object) -> object:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _check_key(name: str, value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} must be hashable, like a str or a tuple, not {value!r}") from None
    return value


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "watchdog": check_duration,
    "delay_before_next": check_duration,
    "name": check_name,
    "priority": _check_priority,
    "preempt": _check_flag,
    "key": _check_key,
    "start_within": check_duration,
    "time_limit": check_duration,
}
