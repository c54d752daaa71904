"""SIGTERM and SIGHUP make every device safe, and only then end the process as they would have.

    signal ─> each device halts and runs its on_close ─> each ends its connection ─> death
              side by side, in its own Trio run          once all are safe           by that signal

The handler raises nothing, since an exception that lands inside Trio can skip cleanup. It only
notes the signal, and asks each device's run to act. From then on `guard.signal` is set, and devices
keep the rest of the program from writing or from leaving their blocks.
"""

from __future__ import annotations

import _thread
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import trio

NAMES = ("SIGTERM", "SIGHUP", "SIGBREAK")
SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
LONGEST_ENDING = 33.0  # Seconds: `on_close` may wait for 2, and may then run for 30.
MAIN_THREAD_PATIENCE = 1.0
Handler = Callable[[int, object], None] | signal.Handlers


@dataclass(eq=False)
class Ward:
    """An open device."""

    make_safe: Callable[[], None]  # Called in its Trio run, after the signal.
    has_on_close: bool
    is_safe: bool = False
    token: trio.lowlevel.TrioToken = field(default_factory=trio.lowlevel.current_trio_token)
    thread: int = field(default_factory=threading.get_ident)


class Guard:
    """There is one for the process. It has no lock, as the handler could interrupt a holder."""

    def __init__(self) -> None:
        self.signal: int | None = None
        # Each has an event loop call `update_handlers`, since that loop may be on the main thread.
        self.waiting_loops: set[Callable[[], None]] = set()
        self._wards: set[Ward] = set()
        self._with_on_close: set[Ward] = set()
        self._expected = 0
        self._needs_met = 0  # How many needed the handlers when those were last updated.
        self._is_time_to_die = False
        self._fork = threading.local()

    # Devices

    def add(self, ward: Ward) -> None:
        self._wards.add(ward)
        if ward.has_on_close:
            self._with_on_close.add(ward)
        if self.signal is not None:  # The handler has just missed it.
            ward.token.run_sync_soon(ward.make_safe)
        self._note_change()

    def remove(self, ward: Ward) -> None:
        self._wards.discard(ward)
        self._with_on_close.discard(ward)
        if self.signal is not None and not self._wards:
            self._die()
        self._note_change()

    def _note_change(self) -> None:
        self.update_handlers()
        for ask_for_update in list(self.waiting_loops):
            ask_for_update()

    def has_devices_on(self, thread: int) -> bool:
        return any(ward.thread == thread for ward in list(self._wards))

    async def wait_until_all_are_safe(self) -> None:
        """One device's `on_close` may need another device, which may be on another thread."""
        while not all(ward.is_safe for ward in list(self._wards)):
            await trio.sleep(0.005)

    async def stay_if_ending(self) -> None:
        """After the signal, this never returns."""
        while self.signal is not None:
            with trio.CancelScope(shield=True), suppress(KeyboardInterrupt):
                await trio.sleep_forever()

    # The handlers

    @contextmanager
    def expecting_a_device(self) -> Iterator[None]:
        """Another thread may open a device, and only the main thread can set a handler for it."""
        step = 1 if _is_main_thread() else 0
        try:
            self._expected += step
            self.update_handlers()
            yield
        finally:
            self._expected -= step
            self.update_handlers()

    def update_handlers(self) -> None:
        """Take the signals that nobody handles, or give them back. Only the main thread can."""
        needs = len(self._with_on_close) + self._expected + (self.signal is not None)
        if needs != self._needs_met and _is_main_thread():
            if needs:
                _replace_handlers(signal.SIG_DFL, self._handle)
            else:
                _replace_handlers(self._handle, signal.SIG_DFL)
            self._needs_met = needs

    def _handle(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal = number
            self._is_time_to_die = not self._with_on_close
            self._start_ending()
        if self._is_time_to_die:
            signal.signal(self.signal, signal.SIG_DFL)
            signal.raise_signal(self.signal)
            os._exit(128 + self.signal)  # Process 1 of a container ignores its own signals.

    def _start_ending(self) -> None:
        silence_dead_outputs()
        with suppress(RuntimeError):  # Early releases of Python 3.12 start no thread at exit.
            _thread.start_new_thread(self._die, (LONGEST_ENDING,))  # The loop may be blocked.
        for ward in list(self._wards):
            with suppress(trio.RunFinishedError):
                ward.token.run_sync_soon(ward.make_safe)

    def _die(self, after: float = 0) -> None:
        """Only the main thread can restore the default handler, so ours is run there once more."""
        assert self.signal is not None
        time.sleep(after)
        self._is_time_to_die = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal)
        else:
            signal.raise_signal(self.signal)
        time.sleep(MAIN_THREAD_PATIENCE)
        os._exit(128 + self.signal)

    # Forking. A signal that reached the child before it had the default handlers would be lost.

    def before_fork(self) -> None:
        self._fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def after_fork_in_parent(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork.mask)

    def after_fork_in_child(self) -> None:
        self.signal, self._expected = None, 0
        self._wards.clear()
        self._with_on_close.clear()
        self.waiting_loops.clear()
        self.update_handlers()
        self.after_fork_in_parent()


guard = Guard()
if hasattr(os, "register_at_fork"):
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


def _replace_handlers(old: Handler, new: Handler) -> None:
    for number in SIGNALS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def silence_dead_outputs() -> bool:
    """Once the terminal or `tee` has gone, a `print` would raise before the heater is off.

    True if stdout or stderr was found dead, and now leads nowhere.
    """
    if not hasattr(select, "poll"):
        return False
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        for descriptor, _ in (dead := outputs.poll(0)):
            os.dup2(nowhere.fileno(), descriptor)
        return bool(dead)
    return False
