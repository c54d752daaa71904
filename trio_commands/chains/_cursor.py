"""Where a run is.

A chain's blocks hold no state. Each run has one `RunState`, and a `Cursor` for each section that
it is inside. Cursors form a tree through `parent`, with one leaf for each branch.

In this package a "scope" is a `Context`. Trio's kind is always called a cancel scope.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import trio
from trio.lowlevel import Task, checkpoint_if_cancelled, current_task

from trio_commands._common.errors import add_note
from trio_commands._common.events import new_id
from trio_commands._common.text import printable
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.yielding import Pace
from trio_commands.chains._cleanup import Shield
from trio_commands.chains._steering import Steering
from trio_commands.chains._structure import MAX_DEPTH, TOO_DEEP, PlacedStep, Section
from trio_commands.chains._watchdog import StepWatchdog

STEPS_BETWEEN_CHECKS = 16
YIELD_INTERVAL = 0.002


class RunState:
    """What all the cursors of one run share. A nested executor shares it too.

    Setting `steps_until_check` to 0 makes the run check for an interrupt or a pause as soon as its
    current step returns. That works from any thread, even if no step ever waits.
    """

    wiretaps: trio.Nursery

    def __init__(self, steering: Steering | None) -> None:
        self.steering = steering
        self.trio_thread = current_trio_thread()
        self.cancel_scope = trio.CancelScope()
        self.pace = Pace(self.trio_thread.now, YIELD_INTERVAL)
        self.steps_until_check = STEPS_BETWEEN_CHECKS
        self.is_interrupted = False

    def interrupt(self) -> None:
        """From any thread. The flag stops the next step, before the cancellation arrives."""
        self.is_interrupted = True
        self.steps_until_check = 0
        self.trio_thread.call(self.cancel_scope.cancel)

    def check(self) -> Awaitable[None]:
        """Await this before starting anything, to raise a pending cancellation or interrupt."""
        if self.is_interrupted and not self.cancel_scope.cancel_called:
            self.cancel_scope.cancel()
        return checkpoint_if_cancelled()


class Cleanup(NamedTuple):
    """A rollback or finally section that is running, and the nurseries outside its shield."""

    shield: Shield
    wiretaps: trio.Nursery
    nursery: trio.Nursery


class Cursor:
    """One task's place in one section: the step that it is at, and the pass.

    Only that task moves the cursor. Other threads may read it, for `position`.
    """

    __slots__ = (
        "added",
        "cleanup",
        "depth",
        "entry",
        "excuses",
        "handled",
        "is_between_steps",
        "is_branch",
        "is_step_unstarted",
        "nursery",
        "parent",
        "passes",
        "run",
        "section",
        "serial",
        "since",
        "skip_cancel_scope",
        "steering",
        "task",
        "vouched_for",
        "wiretaps",
    )

    nursery: trio.Nursery  # For background steps: the innermost executor's.

    def __init__(self, section: Section, parent: Cursor | None, run: RunState) -> None:
        self.depth: int = 0 if parent is None else parent.depth + 1
        if self.depth > MAX_DEPTH:
            raise RuntimeError(TOO_DEEP)
        self.serial = new_id()  # Not `id(self)`, which a later cursor may get again.
        self.section = section
        self.parent = parent
        self.run = run
        self.wiretaps: trio.Nursery = (
            parent.wiretaps if parent and parent.run is run else run.wiretaps
        )
        self.task: Task | None = current_task()  # None once it has ended.
        self.entry: PlacedStep | None = None
        self.passes = 0
        self.added: list[PlacedStep] | None = None  # By a manual step, for this pass.
        self.handled = sys.exception()  # In a catch or finally block, the error that led here.
        self.cleanup: Cleanup | None = parent and parent.cleanup  # type: ignore[assignment]
        self.steering: Steering | None = run.steering if parent is None else parent.steering
        self.is_between_steps = False  # Held by a pause, or in the backoff of a `retry`.
        # A pause holds the cursor before `entry`. This stays set if the run is stopped meanwhile,
        # so that a consuming executor can take the step back.
        self.is_step_unstarted = False
        self.skip_cancel_scope: trio.CancelScope | None = None
        self.since, self.excuses = 0.0, 0  # These two belong to the `StepWatchdog`.
        self.is_branch = False  # Of a `Parallel` or a `Race`, which passes the step's result on.
        self.vouched_for: object = None  # A result that may look like dropped work, and is not.

    @property
    def keeps_result(self) -> bool:
        """Whether the current step's result ends up in a variable."""
        if self.entry is not None and self.entry.store_as is not None:
            return True
        return self.is_branch and self.parent is not None and self.parent.keeps_result

    @property
    def has_started_a_step(self) -> bool:
        return self.entry is not None and (self.entry.number > 1 or not self.is_step_unstarted)

    @property
    def watchdog(self) -> StepWatchdog | None:
        return None if self.steering is None else self.steering.watchdog

    def restart_watchdog(self) -> None:
        if (watchdog := self.watchdog) is not None:
            watchdog.lap(self)

    @property
    def is_paused(self) -> bool:
        return self.steering is not None and self.steering.is_paused and self.cleanup is None

    @property
    def is_skipping(self) -> bool:
        return self.skip_cancel_scope is not None and self.skip_cancel_scope.cancel_called

    def check_after_step(self) -> None:
        """Check for a pause as soon as the current step returns."""
        self.run.steps_until_check = 0

    def child(self, section: Section) -> Cursor:
        cursor = Cursor(section, self, self.run)
        cursor.nursery = self.nursery
        return cursor

    def frozen(self) -> Cursor:
        """A copy that stays at this step, for a task that goes on after the chain has moved on."""
        cursor = copy.copy(self)
        cursor.parent = self.parent and self.parent.frozen()
        cursor.steering = None
        return cursor

    def note_path(self, error: Exception) -> None:
        """Add a note with this step's path to `error`, unless a step inside it has added one."""
        notes = getattr(error, "__notes__", [])
        for stale in [note for note in notes if isinstance(note, _PathNote)]:
            if error is self.handled or self._place in stale.places:
                return
            notes.remove(stale)
        note = _PathNote(f"in chain {self.path}")
        note.places = {cursor._place for cursor in self._outwards()}
        add_note(error, note)

    @property
    def path(self) -> str:
        cursors = list(self._outwards())[::-1]
        return printable(" > ".join(word for cursor in cursors for word in cursor._words()))

    @property
    def step_numbers(self) -> list[tuple[int, int]]:
        """A key that sorts branches in the order in which they were written."""
        return [cursor._place[1:] for cursor in self._outwards()][::-1]

    @property
    def _place(self) -> tuple[int, int, int]:
        return self.serial, self.passes, entry.number if (entry := self.entry) else 0

    def _outwards(self) -> Iterator[Cursor]:
        cursor: Cursor | None = self
        while cursor is not None:
            yield cursor
            cursor = cursor.parent

    def _words(self) -> Iterator[str]:
        label = self.section.label
        if label == EACH_PASS:
            if self.entry is not None:  # With no entry, the loop is testing its condition.
                yield f"pass {self.passes}"
        elif label and not (self.parent and self.parent._is_at(label)):
            yield label
        if (entry := self.entry) is not None and entry.number:
            yield f"step {entry.number} ({entry.name})"

    def _is_at(self, name: str) -> bool:
        return (entry := self.entry) is not None and entry.name == name


EACH_PASS = "each pass"  # The label of a loop's body.
ROLLBACK = "rollback"


class _PathNote(str):
    """A note that knows which steps it names, since an error may be raised again elsewhere."""

    places: set[tuple[int, int, int]]


current_cursor: ContextVar[Cursor | None] = ContextVar("current_cursor", default=None)


def calling_cursor() -> Cursor | None:
    """The cursor whose step is making this call. Other tasks merely inherit the contextvar."""
    cursor = current_cursor.get()
    return cursor if cursor is not None and cursor.task is current_task() else None


def unwatched(cursor: Cursor | None) -> AbstractContextManager[None]:
    """The watchdog of a `ChainCommand` does not count this block, and starts afresh after it."""
    watchdog = cursor and cursor.watchdog
    return watchdog.excusing(cursor) if watchdog else nullcontext()


def check_for_stop() -> Awaitable[None]:
    """`RunState.check` for a wrapper, which may also be called outside any chain."""
    cursor = current_cursor.get()
    return checkpoint_if_cancelled() if cursor is None else cursor.run.check()


def enclosing_cursor() -> Cursor:
    if (cursor := current_cursor.get()) is None:
        raise RuntimeError("this step works only in a chain: use `await CommandExecutor(it).run()`")
    return cursor
