"""serialx's blocking ports, with what they lack. A method that can block runs in a worker thread.

serialx has no public way to change a baud rate without discarding input or moving DTR and RTS, or
to fix the timeouts of a Windows handle. So these classes use its `PRIVATE_NAMES`, and no other file
uses any. Importing this file fails if the installed serialx lacks one.
"""

from __future__ import annotations

import errno
import os
import struct
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import serialx

WRITE_PATIENCE = 5.0  # Seconds that a write may block its thread, which cannot be cancelled.
BAUDRATE_TOLERANCE = 0.03  # Two ends that differ by much more than this misread each other's bits.
TCGETS2 = 0x802C542A  # Linux's request for a port's settings, with the baud rate as a number.

_HINTS: dict[int | None, str] = {
    errno.ENOENT: "There is no such serial port: check its path, and that it is plugged in",
    errno.EACCES: "Another program has this serial port, or this user may not open it",
    errno.EBUSY: "Another program is using this serial port",
    errno.ENOTTY: "Is {} a serial port?",
}

# The ports that this program has tried to open. If the system refuses us a port, the error names
# the device among these that has it. We never refuse a port because of this set.
_ports: weakref.WeakSet[Port] = weakref.WeakSet()
_ports_lock = threading.Lock()


class Port(serialx.BaseSerial):
    """What all platforms share. Each subclass is mixed with serialx's class for its platform."""

    _device: str | None  # The name of the device that opened it.
    _real_path: str

    def __init__(self, path: str, **settings: Any) -> None:
        super().__init__(path, **settings)
        self.flow_control = {kind for kind in ("xonxoff", "rtscts", "dsrdtr") if settings.get(kind)}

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

    def write_briefly(self, data: bytes | bytearray | memoryview) -> None:
        self.write(data, timeout=WRITE_PATIENCE)

    def check_is_ours_to_set(self, line: str) -> None:
        if (setting := {"dtr": "dsrdtr", "rts": "rtscts"}[line]) in self.flow_control:
            raise ValueError(f"{line} cannot be set, since flow control ({setting}=True) drives it")

    def change(self, baudrate: int | None, dtr: bool | None, rts: bool | None) -> None:
        if not self.flow_control:  # Otherwise `drain` has flushed, in a way that can be cancelled.
            self.flush()
        if baudrate is not None:
            before = self.baudrate
            try:
                self._set_baudrate(baudrate)
            except Exception:
                self._set_baudrate(before)  # The port may have fallen back to some third rate.
                raise
        self.set_modem_pins(dtr=dtr, rts=rts)

    def _set_baudrate(self, baudrate: int) -> None:
        """Each platform's way to change the rate, keeping unread input, DTR and RTS as they are."""

    def _resolve(self, path: str) -> str:
        """The one name that a port has, however its path was spelt."""
        return os.path.realpath(path)


class WindowsPort(Port):
    def _apply_commtimeouts(self, **_: float | None) -> None:
        """Set both timeouts, always to the same values. A read never waits.

        A handle has one record for both. serialx fills in only the one for the call at hand, so
        a write that started just after a read in another thread would have none, and never end.
        """
        native: Any = super()
        native._apply_commtimeouts(read_timeout=0, write_timeout=WRITE_PATIENCE)

    def change(self, baudrate: int | None, dtr: bool | None, rts: bool | None) -> None:
        """serialx restores the levels "on open" with each new rate, so those must change too."""
        super().change(baudrate, dtr, rts)
        self._dtr_on_open = self.dtr_on_open if dtr is None else serialx.PinState.convert(dtr)
        self._rts_on_open = self.rts_on_open if rts is None else serialx.PinState.convert(rts)

    def _set_baudrate(self, baudrate: int) -> None:
        # Windows sets DTR and RTS along with the rate. Unless serialx is told the flow control
        # too, it gives Windows their old levels, and they twitch.
        flow = self.flow_control
        self.reconfigure_port(baudrate=baudrate, rtscts="rtscts" in flow, dsrdtr="dsrdtr" in flow)

    def _resolve(self, path: str) -> str:
        return path.removeprefix("\\\\.\\").upper()


if sys.platform == "win32":
    PRIVATE_NAMES = "_apply_commtimeouts", "_dtr_on_open", "_rts_on_open"
    _PlatformPort = WindowsPort
else:
    import fcntl
    import termios

    PRIVATE_NAMES = "_after_configure_port", "_baudrate", "_build_ispeed"

    class _PlatformPort(Port):
        _locking_process: int | None = None

        def open(self) -> None:
            """serialx takes a `flock`, which other programs may ignore. `TIOCEXCL` binds them."""
            super().open()
            if self.exclusive:
                self._locking_process = os.getpid()
                with suppress(OSError):  # A port that lacks this still has the `flock`.
                    fcntl.ioctl(self.fileno(), termios.TIOCEXCL)

        def close(self) -> None:
            # Both locks would last as long as any forked child has the descriptor, so we undo them.
            # The locks are not a child's to undo, nor those of an `open` that they have refused.
            if self._locking_process and self._locking_process == os.getpid():
                self._locking_process = None
                with suppress(OSError):  # It was unplugged.
                    fcntl.ioctl(self.fileno(), termios.TIOCNXCL)
                with suppress(OSError):  # Last, or we could undo the next opener's `TIOCEXCL`.
                    fcntl.flock(self.fileno(), fcntl.LOCK_UN)
            super().close()

        def _set_baudrate(self, baudrate: int) -> None:
            self._baudrate = baudrate
            self._after_configure_port()  # `reconfigure_port` would discard all unread input.

        def _after_configure_port(self) -> None:
            """Set the baud rate, and mend XON/XOFF. serialx also calls this as it opens the port.

            serialx sets `IXANY`, with which any byte from the device ends an XOFF. And it keeps
            whichever characters the port's last user has chosen for XON and XOFF.
            """
            native: Any = super()
            try:
                input_flags, *flags, _, _, characters = termios.tcgetattr(self.fileno())
                characters[termios.VSTART], characters[termios.VSTOP] = b"\x11", b"\x13"
                speed = native._build_ispeed()
                settings = [input_flags & ~termios.IXANY, *flags, speed, speed, characters]
                termios.tcsetattr(self.fileno(), termios.TCSANOW, settings)
            except termios.error as error:
                raise OSError(*error.args) from None
            native._after_configure_port()  # It sets a rate that termios has no constant for.
            if sys.platform == "linux":
                self._check_baudrate()

        def _check_baudrate(self) -> None:
            """Asked for a rate that it cannot do, a Linux driver picks another and succeeds."""
            actual = wanted = self.baudrate
            with suppress(OSError):  # A few processors, such as MIPS, give it another number.
                [actual] = struct.unpack("40xI", fcntl.ioctl(self.fileno(), TCGETS2, bytes(44)))
            if abs(actual - wanted) > wanted * BAUDRATE_TOLERANCE:
                why = f"serial port {self.path} cannot do {wanted} baud, and chose {actual}"
                raise OSError(errno.EINVAL, f"{why}: use that rate, or another adapter")


NativePort: type[Port] = type("NativePort", (_PlatformPort, serialx.Serial), {})

_sample = serialx.Serial()  # type: ignore[abstract]
if missing := [name for name in PRIVATE_NAMES if not hasattr(_sample, name)]:
    raise ImportError(
        f"Serial cannot use this version of serialx, which lacks {', '.join(missing)}: "
        "upgrade trio-commands, or install serialx 1.15"
    )
