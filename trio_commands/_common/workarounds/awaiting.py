"""Telling whether an `await` has to wait."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from types import coroutine
from typing import Any, TypeVar

from trio.lowlevel import cancel_shielded_checkpoint

T = TypeVar("T")


class Watch:
    """Follows an `await` step by step, which is how to tell whether it has to wait."""

    _CHECKPOINT = next(cancel_shielded_checkpoint().__await__())

    def __init__(self, on_wait: Callable[[], object] = lambda: None) -> None:
        self.steps = 0
        self.is_waiting = False
        self._on_wait = on_wait

    @coroutine
    def follow(self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        steps, answer = work.__await__(), None
        try:
            while True:
                request = steps.send(answer)
                self.is_waiting = request is not self._CHECKPOINT
                if self.is_waiting:
                    self._on_wait()
                answer = yield request
                self.steps += 1
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            self.is_waiting = False
            steps.close()
