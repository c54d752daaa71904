"""The options of one command: how they are typed, checked and combined."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, fields
from math import inf, isfinite
from operator import attrgetter
from typing import Any, TypedDict

from trio_commands._common.callables import NO_TIMEOUT
from trio_commands._common.quantities import check_duration, check_flag, check_name

Rank = tuple[int, float]  # The lower rank goes first.
GROUP = "<group>"  # A device's own keyword, which no user can give by accident.


class BlockOptions(TypedDict, total=False):
    """The keywords of `exclusive` and `reserve`: all of `CommandOptions` except `watchdog`."""

    name: str | None
    delay_before_next: float
    priority: float
    preempt: bool
    urgent: bool
    read_only: bool
    key: Hashable
    start_within: float
    time_limit: float


class CommandOptions(BlockOptions, total=False):
    """The keywords of `run`, `enqueue` and a device's requests.

    Attributes:
        name: What errors, logs and timelines call the command. By default, the name of its function
            or class.
        watchdog: Seconds that the command may run. By default, the processor's watchdog.
        delay_before_next: Seconds after the command's end in which nothing starts.
        priority: Higher goes first. The default is 0.
        preempt: Cancel the running commands and go next, even if the queue is full or paused.
            Running commands that are urgent, or were given `preempt` themselves, are spared.
            Settling and recovery still apply.
        urgent: Start now, or at the latest after `start_within`, even beside a running command. An
            urgent command cancels nothing.
        read_only: Your word that the command changes nothing. It passes a halt and a reservation.
        key: Cancel the pending command with this key, and take its place in the queue. If the two
            priorities differ, the new command is placed by its own priority instead. An urgent
            command replaces an ordinary one, but an ordinary command never replaces an urgent one.
        start_within: Seconds to wait for a turn, from the call. After that, the command ends as
            `WATCHDOG` without starting; an urgent command starts anyway. With 0, an ordinary
            command runs only if the processor is free.
        time_limit: Seconds that the command may run in all, however often its watchdog is reset.
    """

    watchdog: float


@dataclass(slots=True)
class Options:
    """The value of every option.

    Commands that are given no options share one instance, so change only a fresh copy.
    """

    watchdog: float = inf
    delay_before_next: float = 0
    name: str | None = None
    priority: float = 0
    preempt: bool = False
    urgent: bool = False
    read_only: bool = False
    key: Hashable = None
    start_within: float = inf
    time_limit: float = inf

    # The remaining fields are set by the library alone.
    group: Hashable = None  # The job is passed over while the supervisor blocks this group.
    is_exclusive: bool = False
    reserves: bool = False
    passes_pause: bool = False
    is_forced: bool = False  # The job is urgent, and its `start_within` is up.
    is_final: bool = False  # A processor's last command, which nothing can cancel.
    keywords: Container[str] = ()  # The call's keywords, which override a command's attributes.
    rank: Rank = (0, 0)

    def updated(self, given: Mapping[str, object]) -> Options:
        """A copy with a user's options, which are checked."""
        options = Options(*_values_of(self))
        for name, value in given.items():
            if name in _CHECKS:
                setattr(options, name, _CHECKS[name](name, value))
            elif name == GROUP:
                options.group = value
            elif name == "timeout":
                raise TypeError(NO_TIMEOUT)
            else:
                raise TypeError(
                    f"unknown option {name!r}: the options are {', '.join(_CHECKS)}. "
                    "To pass a keyword to the function, use functools.partial"
                )
        # A nested command inherits both flags, and cannot switch them off.
        if self.urgent or self.read_only:
            options.urgent |= self.urgent
            options.read_only |= self.read_only
        if options.urgent and not self.urgent and "start_within" not in given:
            options.start_within = 0
        return options._ranked()

    def replaced(self, **changes: Any) -> Options:
        """A copy with the library's own changes."""
        options = Options(*_values_of(self))
        for name, value in changes.items():
            setattr(options, name, value)
        return options._ranked()

    def _ranked(self) -> Options:
        if self.urgent:
            self.is_forced |= not self.start_within
            self.rank = -3 if self.is_forced else -2, -self.priority
        elif self.preempt or self.passes_pause:
            self.rank = -1, 0
        else:
            self.rank = 0, -self.priority
        return self


NO_OPTIONS = Options()
_values_of = attrgetter(*(field.name for field in fields(Options)))


def _check_priority(name: str, value: object) -> object:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}; to go first, use preempt=True")
    return value


def check_hashable(name: str, value: object) -> object:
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
    "preempt": check_flag,
    "urgent": check_flag,
    "read_only": check_flag,
    "key": check_hashable,
    "start_within": check_duration,
    "time_limit": check_duration,
}
