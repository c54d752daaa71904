"""What a program that is dying of a signal owes its user: its data, and no needless noise."""

from __future__ import annotations

import gc
import io
import os
import select
import stat
import sys
import threading
from contextlib import suppress
from typing import Any

import trio

from trio_commands._common.base_error import CommandError
from trio_commands._common.errors import leaves

TIME_TO_FLUSH = 2.0
_EXPECTED = SystemExit, CommandError, trio.Cancelled, trio.ClosedResourceError


def is_expected_at_the_end(error: BaseException) -> bool:
    """Whether the error says no more than that the ending has stopped some work."""
    return all(isinstance(leaf, _EXPECTED) for leaf in leaves(error))


def hide_expected_tracebacks() -> None:
    def in_main(kind: Any, error: BaseException, traceback: Any) -> None:
        if not is_expected_at_the_end(error):
            main_hook(kind, error, traceback)

    def in_thread(uncaught: Any) -> None:
        if not is_expected_at_the_end(uncaught.exc_value):
            thread_hook(uncaught)

    main_hook, sys.excepthook = sys.excepthook, in_main
    thread_hook, threading.excepthook = threading.excepthook, in_thread


def flush_files() -> None:
    """Save what open files still hold. A flush can block for ever, so it gets a time limit."""

    def flush() -> None:
        buffered = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
        for file in [each for each in gc.get_objects() if issubclass(type(each), buffered)]:
            with suppress(Exception):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.flush()
        with suppress(Exception):  # Last, since it may be a pipe that nobody reads.
            sys.stdout.flush()

    with suppress(RuntimeError):  # No thread can start any more.
        (flusher := threading.Thread(target=flush, daemon=True)).start()
        flusher.join(TIME_TO_FLUSH)


def silence_dead_outputs() -> bool:
    """Once the terminal or `tee` has gone, a `print` would raise before the heater is off.

    True if stdout or stderr was found dead, and now leads nowhere.
    """
    if sys.platform == "win32":
        return False
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        for descriptor, _ in (dead := outputs.poll(0)):
            os.dup2(nowhere.fileno(), descriptor)
        return bool(dead)
    return False
