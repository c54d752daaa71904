"""The lightest ways for tasks to sleep until they are told to look again.

A signal handler's `sys.exit` can land in a `wake`, and a later `wake` must then finish the work
without waking any task twice. So a sleeper is marked in its `custom_sleep_data`, which Trio clears
in the very step that wakes it.
"""

from __future__ import annotations

from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)


class Wakeup:
    """Lets one task sleep. A `wake` with no sleeper is lost, so wait in a loop on a condition."""

    __slots__ = ("sleeper",)

    def __init__(self) -> None:
        self.sleeper: Task | None = None

    @property
    def is_awaited(self) -> bool:
        return self.sleeper is not None

    @enable_ki_protection
    async def wait(self) -> None:
        self.sleeper = task = current_task()
        task.custom_sleep_data = self
        await wait_task_rescheduled(self._give_up)

    @enable_ki_protection
    def wake(self) -> None:
        if (sleeper := self.sleeper) is not None and sleeper.custom_sleep_data is self:
            reschedule(sleeper)
        self.sleeper = None

    def _give_up(self, _raise_cancel: object) -> Abort:
        self.sleeper = None
        return Abort.SUCCEEDED


class Broadcast:
    """A `Wakeup` for any number of tasks, lighter than a `ParkingLot`."""

    __slots__ = ("sleepers",)

    def __init__(self) -> None:
        self.sleepers: dict[Task, None] = {}

    @property
    def is_awaited(self) -> bool:
        return bool(self.sleepers)

    @enable_ki_protection
    async def wait(self) -> None:
        def give_up(_raise_cancel: object) -> Abort:
            del self.sleepers[task]
            return Abort.SUCCEEDED

        self.sleepers[task := current_task()] = None
        task.custom_sleep_data = self
        await wait_task_rescheduled(give_up)

    @enable_ki_protection
    def wake(self) -> None:
        for sleeper in self.sleepers:
            if sleeper.custom_sleep_data is self:
                reschedule(sleeper)
        self.sleepers.clear()
