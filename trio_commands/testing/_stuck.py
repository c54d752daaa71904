"""Looking into the tasks of a run, and prying them loose when they are stuck."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextlib import suppress
from types import FrameType, MethodType

import outcome
import trio
from trio.lowlevel import Task

from trio_commands.testing._places import (
    called,
    family,
    frames_of,
    is_the_users,
    module_of,
    whereabouts,
)

_OURS = "trio_commands."


def describe_tasks(root: Task) -> str:
    """A line for each of the user's tasks, and then one for all of the library's."""
    lines, folded = list[str](), Counter[str]()
    for task in family(root):
        if task is not root and _is_the_librarys(task):
            folded[task.name.removeprefix(_OURS)] += 1
        else:
            lines.append(f"{called(task)} is waiting at {whereabouts(task)}")
    if folded:
        names = (name if count == 1 else f"{name} ({count})" for name, count in folded.items())
        lines.append(f"the library's own tasks: {', '.join(names)}")
    return "\n".join(f"  {line}" for line in lines)


def _is_the_librarys(task: Task) -> bool:
    """Whether the library started it, and it is in none of the user's code."""
    frames = [frame for frame, _ in frames_of(task)]
    return bool(frames) and _is_internal(frames[0]) and not any(map(is_the_users, frames))


def _is_internal(frame: FrameType) -> bool:
    """Ours, and not public: `start_soon(device.request, ...)` makes a task of the user's."""
    if not module_of(frame).startswith(_OURS):
        return False
    package = sys.modules[module_of(frame).partition("._")[0]]
    owner, name = frame.f_code.co_qualname.partition(".")[0], frame.f_code.co_name
    return owner not in package.__all__ or name.startswith("_")


def remove_shields(root: Task) -> None:
    """Let a cancellation in. Trio does not list scopes, but each `with` has one on its stack."""
    unvisited: list[object] = [task.coro for task in family(root)]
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
    for task in family(root):
        if not any(nursery.child_tasks for nursery in task.child_nurseries):
            with suppress(AssertionError):  # Trio's word for a task that is awake already.
                trio.lowlevel.reschedule(task, outcome.Error(SystemExit("ended after a deadlock")))
