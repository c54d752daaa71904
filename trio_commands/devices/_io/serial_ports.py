"""serialx's blocking ports, with what they lack. Their methods run in worker threads.

serialx has no public way to change a baud rate alone, or to fix the timeouts of a Windows handle.
So these classes use some of its private names, and no other file does.
"""

from __future__ import annotations

import errno
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import serialx

if sys.platform != "win32":
    import fcntl
    import termios

# Seconds that a thread may block, as it cannot be cancelled.
READ_PATIENCE = 0.05
WRITE_PATIENCE = 5.0

_HINTS: dict[int | None, str] = {
    errno.ENOENT: "There is no such serial port: check its path, and that it is plugged in",
    errno.EACCES: "Another program has this serial port, or this user may not open it",
    errno.EBUSY: "Another program is using this serial port",
    errno.ENOTTY: "Is {} a serial port?",
}

# The ports that this program has tried to open. They only explain a refusal, and never cause one.
_ports: weakref.WeakSet[Port] = weakref.WeakSet()
_ports_lock = threading.Lock()


class Port(serialx.BaseSerial):
    """What all platforms share. Each subclass is mixed with serialx's class for its platform."""

    _device: str | None  # The name of the device that opened it.
    _real_path: str

    @property
    def seconds_per_byte(self) -> float:
        has_parity = self.parity is not serialx.Parity.NONE
        return (1 + self.byte_size + has_parity + float(self.stopbits)) / self.baudrate

    def open_for(self, device: str | None) -> None:
        self._device, self._real_path = device, self._resolve(str(self.path))
        with _ports_lock:  # Before opening, as two devices may open one port at the same moment.
            _ports.add(self)
        try:
            self.open()
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.EACCES) and (holder := self._find_holder()):
                raise OSError(errno.EBUSY, self._held_by(holder)) from None
            if error.errno in _HINTS:
                error.add_note(_HINTS[error.errno].format(self.path))
            raise

    def _find_holder(self) -> Port | None:
        with _ports_lock:
            return next((p for p in _ports if p.is_open and p._real_path == self._real_path), None)

    def _held_by(self, holder: Port) -> str:
        who = "a stream" if holder._device is None else f"the device {holder._device!r}"
        return (
            f"serial port {self.path} is already open in this program, as {who}: "
            "use that, or close it first"
        )

    def read_briefly(self, most: int) -> bytes:
        buffer = bytearray(min(most, self.num_unread_bytes() or 1))
        return bytes(buffer[: self.readinto(buffer, timeout=READ_PATIENCE)])

    def write_briefly(self, data: bytes | bytearray | memoryview) -> None:
        self.write(data, timeout=WRITE_PATIENCE)

    def check_is_ours_to_set(self, line: str) -> None:
        setting, is_on = {"dtr": ("dsrdtr", self._dsrdtr), "rts": ("rtscts", self._rtscts)}[line]
        if is_on:
            raise ValueError(f"{line} cannot be set, since flow control ({setting}=True) drives it")

    def change(self, baudrate: int | None, dtr: bool | None, rts: bool | None) -> None:
        if baudrate is not None:
            before = self._baudrate
            try:
                self._set_baudrate(baudrate)
            except Exception:
                self._baudrate = before  # It was stored before the port refused it.
                raise
        if dtr is not None or rts is not None:
            self._set_lines(dtr, rts)

    def _set_lines(self, dtr: bool | None, rts: bool | None) -> None:
        """serialx goes back to its levels "on open" with each new setting, so we change those."""
        if dtr is not None:
            self._dtr_on_open = serialx.PinState.convert(dtr)
        if rts is not None:
            self._rts_on_open = serialx.PinState.convert(rts)
        self.set_modem_pins(self._modem_pins_on_open())

    def _set_baudrate(self, baudrate: int) -> None:
        raise NotImplementedError

    def _resolve(self, path: str) -> str:
        """The one name that a port has, however its path was spelt."""
        raise NotImplementedError


class PosixPort(Port):
    """serialx takes a `flock`, which only stops those who ask for one. `TIOCEXCL` stops `open`."""

    _locking_process: int | None = None

    def open(self) -> None:
        super().open()
        if self.exclusive:
            self._locking_process = os.getpid()
            with suppress(OSError):  # A port that lacks this still has the `flock`.
                fcntl.ioctl(self.fileno(), termios.TIOCEXCL)

    def close(self) -> None:
        # Both locks would last as long as any forked child has the descriptor, so we undo them.
        # Such a child must not, nor an attempt that was refused: the locks are not theirs.
        if self._locking_process == os.getpid():
            self._locking_process = None
            with suppress(OSError):  # It was unplugged.
                fcntl.ioctl(self.fileno(), termios.TIOCNXCL)
            with suppress(OSError):
                fcntl.flock(self.fileno(), fcntl.LOCK_UN)
        super().close()

    def _set_baudrate(self: Any, baudrate: int) -> None:
        """The steps of `reconfigure_port` that set the speed. Its last one discards all input."""
        self._baudrate = baudrate
        try:
            *flags, _, _, characters = termios.tcgetattr(self.fileno())
            speeds = self._build_ispeed(), self._build_ospeed()
            termios.tcsetattr(self.fileno(), termios.TCSANOW, [*flags, *speeds, characters])
        except termios.error as error:
            raise OSError(*error.args) from None
        self._after_configure_port()  # It sets a rate that termios has no constant for.

    def _resolve(self, path: str) -> str:
        return os.path.realpath(path)


class WindowsPort(Port):
    def _apply_commtimeouts(self, **_: float | None) -> None:
        """Set both timeouts, always to the same values.

        A handle has one record for both. serialx fills in only the one for the call at hand, so
        a read that started just after another thread's write would have none, and never end.
        """
        native: Any = super()
        native._apply_commtimeouts(read_timeout=READ_PATIENCE, write_timeout=WRITE_PATIENCE)

    def _set_baudrate(self, baudrate: int) -> None:
        # Windows sets the lines along with the rate. Only when it is given the flow control too
        # does serialx pass their present levels, so that they do not twitch.
        self.reconfigure_port(baudrate=baudrate, rtscts=self._rtscts, dsrdtr=self._dsrdtr)

    def _resolve(self, path: str) -> str:
        return path.removeprefix("\\\\.\\").upper()


NativePort: type[Port] = type(
    "NativePort", (WindowsPort if sys.platform == "win32" else PosixPort, serialx.Serial), {}
)
