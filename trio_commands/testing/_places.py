"""Where in the user's code a task is, and how to say that in a short line.

Frames of Trio and of this library are plumbing, and are left out. All others are "the user's",
even those of an installed package, since that may be what is being tested.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from inspect import currentframe
from pathlib import PurePath
from traceback import walk_stack, walk_tb
from types import FrameType
from weakref import WeakKeyDictionary

import trio
from trio.lowlevel import Task

MAIN_TASK = "the main task"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_PLUMBING = ("trio", "trio_commands", "contextlib", "outcome")
_numbers = WeakKeyDictionary[Task, int]()
Frames = Iterable[tuple[FrameType, int]]


class Place(tuple[tuple[str, int, str], ...]):
    """Lines of code, outermost first, each as its file, its number and its function."""

    def __str__(self) -> str:
        """The innermost line, and the nearest of its callers that is not in an installed file."""
        callers = [line for line in self[:-1] if not _INSTALLED.match(line[0])]
        lines = [*self[-1:], *callers[-1:]]
        return ", called from ".join(f"{fn} ({_short(file)}:{n})" for file, n, fn in lines)


def _short(file: str) -> str:
    """An installed file keeps its package, as in `httpcore/_synchronization.py`."""
    installed = _INSTALLED.match(file)
    return PurePath(file[installed.end() :]).as_posix() if installed else PurePath(file).name


class TaskCounter(trio.abc.Instrument):
    """Numbers the tasks of each name as they start, so that a report can tell them apart."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def task_spawned(self, task: Task) -> None:
        self._counts[task.name] += 1
        _numbers[task] = self._counts[task.name]


def called(task: Task) -> str:
    """Trio names a task after its function in full. The module and outer functions are cut off."""
    module = "".join(f"{module_of(frame)}." for frame, _ in frames_of(task)[:1])
    name = task.name.removeprefix(module).rpartition("<locals>.")[2]
    number = f" #{_numbers[task]}" if _numbers[task] > 1 else ""
    return name if name == MAIN_TASK else f"task {name!r}{number}"


def frames_of(task: Task) -> list[tuple[FrameType, int]]:
    """Empty for a task that has finished, where Trio 0.29 would raise."""
    return [] if task.coro.cr_frame is None else list(task.iter_await_frames())


def users_lines(task: Task) -> Place:
    return _place_of(_the_users(frames_of(task)))


def whereabouts(task: Task) -> Place:
    """The user's lines that a task is waiting at; or else the innermost line."""
    return users_lines(task) or _place_of(frames_of(task)[-2:-1])


def calling_line() -> Place:
    return _place_of(_the_users(walk_stack(currentframe()))[:1])


def places_of(tasks: Iterable[Task]) -> dict[Task, Place]:
    """Of those that are in the user's code, and are not just waiting for a nursery to end."""
    places = {task: users_lines(task) for task in tasks if not _only_awaits_children(task)}
    return {task: place for task, place in places.items() if place}


def cancelled_at(error: BaseException) -> Place:
    """Where a bare `Cancelled` was raised. Nowhere if by an `async with` that only passed it on."""
    frames = list(walk_tb(error.__traceback__)) if isinstance(error, trio.Cancelled) else []
    is_passed_on = any(frame.f_code.co_name == "__aexit__" for frame, _ in frames)
    return Place() if is_passed_on else _place_of(_the_users(frames))


def family(task: Task) -> Iterator[Task]:
    """A task and all that are below it."""
    yield task
    for nursery in task.child_nurseries:
        for child in sorted(nursery.child_tasks, key=lambda child: (child.name, _numbers[child])):
            yield from family(child)


def is_the_users(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] not in _PLUMBING


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _only_awaits_children(task: Task) -> bool:
    frames = [frame for frame, _ in frames_of(task)]
    names = [frame.f_code.co_name for frame in frames if module_of(frame).startswith("trio.")]
    return "__aexit__" in names and any(each.child_tasks for each in task.child_nurseries[-1:])


def _the_users(frames: Frames) -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in frames if is_the_users(frame)]


def _place_of(frames: Frames) -> Place:
    return Place((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
