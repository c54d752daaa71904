"""Where in the user's code a task is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from inspect import currentframe
from traceback import walk_stack, walk_tb
from types import FrameType

import trio
from trio.lowlevel import Task

_PLUMBING = ("trio", "trio_commands", "contextlib", "outcome")
Frames = Iterable[tuple[FrameType, int]]


class Place(tuple[tuple[str, int, str], ...]):
    """Lines of code, outermost first, each as its file, its number and its function."""

    def __str__(self) -> str:
        return " > ".join(f"{file}:{line} in {name}" for file, line, name in self) or "its end"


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


def waiting_in(task: Task, outer_nurseries: int) -> list[Place]:
    """Where the work of a block waits: in its task, and in the nurseries that it has opened."""
    tasks = [each for each in family(task, outer_nurseries) if not _only_awaits_children(each)]
    return list(dict.fromkeys(filter(None, map(users_lines, tasks)))) or [whereabouts(task)]


def cancelled_at(error: BaseException) -> Place:
    """The user's innermost line that raised it, if it is a bare `Cancelled`."""
    frames = walk_tb(error.__traceback__) if isinstance(error, trio.Cancelled) else ()
    return _place_of(_the_users(frames)[-1:])


def family(task: Task, outer_nurseries: int = 0) -> Iterator[Task]:
    """A task and all that are below it, leaving out so many of its outermost nurseries."""
    yield task
    for nursery in task.child_nurseries[outer_nurseries:]:
        for child in sorted(nursery.child_tasks, key=lambda child: child.name):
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
