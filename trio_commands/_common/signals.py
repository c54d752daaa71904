"""SIGTERM, SIGHUP and SIGQUIT make every device safe, let the program unwind, and then kill it.

    signal   each device runs on_close   the program unwinds     flush files, and die of the signal
             |--- side by side ----------|--- 5 s at most -------|

The main thread gets one `SystemExit`, so that its `finally` and `with` blocks run. Outside Trio the
handler raises it. An exception that lands inside Trio can skip cleanup, so there the handler raises
nothing, and each device's block does, once all the devices are safe.

The handler never waits for any of this, since the code that it has interrupted may hold a lock that
`on_close` needs, such as that of `logging`. A thread of its own sees the ending through.
"""

from __future__ import annotations

import _thread
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import trio

from trio_commands._common.last_rites import (
    flush_files,
    hide_expected_tracebacks,
    is_expected_at_the_end,
    silence_dead_outputs,
)

NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
TIME_TO_UNWIND = 5.0
LOOK_EVERY = 0.005
Handler = Callable[[int, object], None] | signal.Handlers


@dataclass(eq=False)
class Ward:
    """An open device, until its connection has been closed."""

    make_safe: Callable[[], None]  # Called in its Trio run, after the signal.
    has_on_close: bool
    seconds_to_end: float
    is_safe: bool = False
    token: trio.lowlevel.TrioToken = field(default_factory=trio.lowlevel.current_trio_token)
    thread: int = field(default_factory=threading.get_ident)


class Guard:
    """There is one for the process. It has no lock, as the handler could interrupt a holder."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._wards: set[Ward] = set()
        self._claims: set[object] = set()  # The wards with `on_close`, and each `ProcessorThread`.
        self._deadline = 0.0  # When to stop waiting for the devices.
        self._is_time_to_die = self._has_handled = self._is_forked = False
        self._fork = threading.local()

    # Who needs the signals

    def add(self, ward: Ward) -> None:
        self._wards.add(ward)
        if ward.has_on_close:
            self.claim(ward)

    def remove(self, ward: Ward) -> None:
        self._wards.discard(ward)
        self.release(ward)

    def claim(self, owner: object) -> None:
        self._claims.add(owner)
        self.update_handlers()

    def release(self, owner: object) -> None:
        self._claims.discard(owner)
        self.update_handlers()

    def update_handlers(self) -> None:
        """Take the signals that nobody handles, or give them back. Only the main thread can."""
        if not _is_main_thread():
            return
        if self._claims or self.signal is not None:
            _replace_handlers(signal.SIG_DFL, self._handle)
        else:
            _replace_handlers(self._handle, signal.SIG_DFL)

    def has_devices_on(self, thread: int) -> bool:
        return any(ward.thread == thread for ward in list(self._wards))

    @property
    def are_all_safe(self) -> bool:
        return all(ward.is_safe for ward in list(self._wards))

    async def wait_until_all_are_safe(self) -> None:
        """One device's `on_close` may need another device, which may be on another thread."""
        while not self.are_all_safe:
            with trio.CancelScope(shield=True), suppress(KeyboardInterrupt):
                await trio.sleep(LOOK_EVERY)

    # The ending

    @trio.lowlevel.enable_ki_protection
    def _handle(self, number: int, _frame: object) -> None:
        """A second signal can land in here. If that raised, the ending would never begin."""
        is_first, self._has_handled = not self._has_handled, True
        if is_first and self.signal is None:
            with ctrl_c_noted([]):
                self._begin(number)
        if self._is_time_to_die:
            signal.signal(number := self.signal or number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # Process 1 of a container ignores its own signals.
        if is_first and not trio.lowlevel.in_trio_run() and threading.main_thread().is_alive():
            raise SystemExit(128 + number)

    def _begin(self, number: int) -> None:
        silence_dead_outputs()
        hide_expected_tracebacks()  # First, since other threads get `Halted` from the next line on.
        self.signal, wards = number, list(self._wards)
        self._is_time_to_die = not any(ward.has_on_close for ward in wards)
        if not self._is_time_to_die:
            self._deadline = time.monotonic() + max(ward.seconds_to_end for ward in wards)
            for ward in wards:
                with suppress(trio.RunFinishedError):
                    ward.token.run_sync_soon(ward.make_safe)
            _start_from_handler(threading.Thread(target=self._see_it_through, daemon=False))

    def _see_it_through(self) -> None:
        """This thread is no daemon, so it also keeps the interpreter from exiting by itself."""
        self._wait_until(lambda: self.are_all_safe)
        if self.are_all_safe and not _is_main_thread():
            threading.main_thread().join(TIME_TO_UNWIND)
        self._wait_until(lambda: not self._wards)
        if not self._is_forked:  # A child's buffers hold its parent's data too.
            flush_files()
        self._die()

    def finish_if_exiting(self) -> None:
        """In `atexit` it is too late for a thread to hold the interpreter, so the caller must."""
        if self.signal is not None and not threading.main_thread().is_alive():
            self._see_it_through()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition() and time.monotonic() < self._deadline:
            time.sleep(LOOK_EVERY)

    def _die(self) -> None:
        """Only the main thread can restore the default handler, so ours is run there once more."""
        assert self.signal is not None
        self._is_time_to_die = True
        if sys.platform != "win32":
            for _ in range(20):  # A signal that comes just as it begins to wait does not wake it.
                signal.pthread_kill(threading.main_thread().ident or 0, self.signal)
                time.sleep(0.05)
        os._exit(128 + self.signal)

    def on_console_event(self, event: int) -> bool:
        """Windows calls this on a new thread. Once the console has closed, returning kills us."""
        if sys.platform == "win32" and signal.getsignal(signal.SIGBREAK) == self._handle:
            if event in (signal.CTRL_BREAK_EVENT, CONSOLE_CLOSED) and self.signal is None:
                self._begin(signal.SIGBREAK)  # SIGBREAK does not wake a main thread that waits.
            if event == CONSOLE_CLOSED and not self._is_time_to_die:
                signal.raise_signal(signal.SIGBREAK)
                for _ in range(5):  # Windows kills us in 5 s, before the usual flush may be due.
                    time.sleep(1)
                    flush_files()
        return False

    def has_stopped(self, error: BaseException | None) -> bool:
        """Whether the error comes of the ending, and so is not worth logging."""
        return self.signal is not None and error is not None and is_expected_at_the_end(error)

    def is_worth_logging(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and self.has_stopped(record.exc_info[1]))

    # Forking. A signal that reached the child before it had the default handlers would be lost.

    def before_fork(self) -> None:
        if sys.platform != "win32":
            self._fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def after_fork_in_parent(self) -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, self._fork.mask)

    def after_fork_in_child(self) -> None:
        self.signal, self._has_handled, self._is_forked = None, False, True
        self._wards.clear()
        self._claims.clear()
        self.update_handlers()
        self.after_fork_in_parent()


guard = Guard()
for _name in ("processor", "chains"):  # Not "devices", which tells of a failed on_close.
    logging.getLogger(f"trio_commands.{_name}").addFilter(guard.is_worth_logging)
CONSOLE_CLOSED = 2
if sys.platform == "win32":
    import ctypes

    _console_handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(guard.on_console_event)
    ctypes.windll.kernel32.SetConsoleCtrlHandler(_console_handler, True)
else:
    os.register_at_fork(
        before=guard.before_fork,
        after_in_parent=guard.after_fork_in_parent,
        after_in_child=guard.after_fork_in_child,
    )


@contextmanager
def ctrl_c_noted(noted: list[KeyboardInterrupt]) -> Iterator[None]:
    """In this block Ctrl-C is added to the list, and not raised, unless the program handles it."""
    is_ours = _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, lambda *_: noted.append(KeyboardInterrupt()))
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _start_from_handler(thread: threading.Thread) -> None:
    """`start` needs a lock that the interrupted code may hold, so another thread calls it."""

    def start() -> None:
        with suppress(RuntimeError):
            thread.start()
        has_started.release()

    (has_started := _thread.allocate_lock()).acquire()
    with suppress(RuntimeError):  # Early releases of Python 3.12 start no thread at exit.
        _thread.start_new_thread(start, ())
        has_started.acquire(timeout=1)


def _replace_handlers(old: Handler, new: Handler) -> None:
    for number in SIGNALS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
