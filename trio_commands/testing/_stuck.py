"""Looking into the tasks of a run, and prying them loose when they are stuck."""

from __future__ import annotations

import gc
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator
from contextlib import suppress
from types import MethodType

import outcome
import trio
from trio.lowlevel import Task

_PLUMBING = ("trio", "trio_commands", "contextlib", "outcome")


def describe_tasks(root: Task) -> str:
    return "\n".join(f"  {task.name} is waiting at {whereabouts(task)}" for task in _tasks(root))


def whereabouts(task: Task) -> str:
    """The user's lines that a task is waiting at, outermost first; or else the innermost line."""
    frames = list(task.iter_await_frames())
    own = [
        (frame, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    ]
    places = (
        f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in own or frames[-2:-1]
    )
    return " > ".join(places) or "its end"


def remove_shields(root: Task) -> None:
    """Let a cancellation in. Trio does not list scopes, but each `with` has one on its stack."""
    unvisited: list[object] = [task.coro for task in _tasks(root)]
    seen = set()
    while unvisited:
        for held in gc.get_referents(unvisited.pop()):
            owner = held.__self__ if isinstance(held, MethodType) else held
            if isinstance(owner, trio.CancelScope):
                owner.shield = False
            elif isinstance(held, (Awaitable, Generator, AsyncGenerator)) and id(held) not in seen:
                seen.add(id(held))
                unvisited.append(held)


def force_awake(root: Task) -> None:
    """The last resort, since whatever a task was waiting on will still think that it is."""
    for task in _tasks(root):
        if not any(nursery.child_tasks for nursery in task.child_nurseries):
            with suppress(AssertionError):  # Trio's word for a task that is awake already.
                trio.lowlevel.reschedule(task, outcome.Error(SystemExit("ended after a deadlock")))


def _tasks(root: Task) -> Iterator[Task]:
    yield root
    for nursery in root.child_nurseries:
        for task in sorted(nursery.child_tasks, key=lambda task: task.name):
            yield from _tasks(task)
