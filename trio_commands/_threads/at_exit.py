"""Having a function called when the program ends, even where `atexit` is not run."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable

CALLS_AT_EXIT = 10  # Ctrl-C can end each before its first line. One that gets further is enough.


def call_at_exit(fn: Callable[[], None]) -> Callable[[], None]:
    """`fn` must be harmless to repeat. Returns a function that takes the request back."""
    finalizer = None
    for _ in range(CALLS_AT_EXIT):
        atexit.register(fn)
    # Before Python 3.13, a forked child of `multiprocessing` runs its finalizers but no `atexit`.
    if sys.version_info < (3, 13) and (util := sys.modules.get("multiprocessing.util")):
        is_child = sys.modules["multiprocessing"].parent_process() is not None
        finalizer = util.Finalize(None, _Last(fn).start, exitpriority=0) if is_child else None

    def forget() -> None:
        atexit.unregister(fn)
        if finalizer is not None:
            finalizer.cancel()

    return forget


class _Last(threading.Thread):
    """Like `atexit`, it waits for the threads that are no daemons, which may yet need a device."""

    def __init__(self, fn: Callable[[], None]) -> None:
        super().__init__(daemon=False)
        self._fn = fn

    def run(self) -> None:
        while others := [t for t in threading.enumerate() if self._waits_for(t)]:
            others[0].join()
        self._fn()

    def _waits_for(self, thread: threading.Thread) -> bool:
        return thread.is_alive() and not (thread.daemon or isinstance(thread, _Last))
