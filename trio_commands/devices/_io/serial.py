"""`Serial`: a serial port, as a value for `connect`."""

from __future__ import annotations

import os
from contextvars import ContextVar
from functools import partial
from typing import Any

import trio

from trio_commands._common.quantities import check_count, check_flag
from trio_commands.devices._io.serial_streams import SerialStream, stream_for

# The name of the device whose `connect` is running. The port remembers it, so that a second
# attempt to open that port gets an error that names this device.
opening_device: ContextVar[str | None] = ContextVar("opening_device", default=None)


class Serial:
    """A serial port, as `connect` for `open_device`. It needs the `serial` extra.

    Opening the port pulses DTR, which resets many boards. While it is open, other programs are
    refused, unless `exclusive=False`. Only a program that runs as root can still get in. A pty,
    such as socat makes, stays locked if our program is killed, until the pty is made again.

    Args:
        path: Such as `"/dev/ttyUSB0"` or `"COM3"`. On Linux, prefer the adapter's name in
            `/dev/serial/by-id`: an adapter that is plugged in again can come back as `ttyUSB1`,
            but that name stays. For a port behind a gateway, use `TCP`.
        baudrate: Bits a second. On Linux, opening raises `OSError` if the port's driver reports
            a rate that is more than 3% off. A port with no real rate, such as some USB modems
            have, needs the rate that the error names.
        settings: For `serialx.Serial`, such as `parity="E"`, `stopbits=2` or `rtscts=True`.

    Raises:
        ImportError: The `serial` extra is missing, or its serialx is of a version that we cannot
            use.
        TypeError: A setting is unknown.
        ValueError: A setting has a bad value, or the path is a URL.
    """

    is_address = True

    def __init__(self, path: str | os.PathLike[str], *, baudrate: int, **settings: Any) -> None:
        self._path = _check_path(os.fsdecode(path))
        check_count("baudrate", baudrate)
        if "timeout" in settings:
            raise TypeError("Serial takes no timeout: give watchdog= where you open the device")
        try:
            from trio_commands.devices._io.serial_ports import NativePort
        except ModuleNotFoundError as error:
            raise ImportError(
                "Serial needs the serialx package: install trio-commands with its `serial` extra"
            ) from error
        self._make = partial(NativePort, self._path, baudrate=baudrate, **settings)
        self._unopened = self._make()  # This checks the settings now, and never opens.
        self._stream: SerialStream | None = None

    def __repr__(self) -> str:
        return f"Serial({self._path!r}, baudrate={self._unopened.baudrate})"

    def __str__(self) -> str:
        return self._path

    async def __call__(self) -> trio.abc.Stream:
        port = self._make()
        await trio.to_thread.run_sync(port.open_for, opening_device.get())
        self._stream = stream_for(port)
        return self._stream

    @property
    def seconds_per_byte(self) -> float:
        """How long a byte takes on the wire, with its start, parity and stop bits.

        It is known before the port is opened, and follows `configure` until the port closes.
        """
        if self._stream is None or self._stream.is_closed:
            return self._unopened.seconds_per_byte
        return self._stream.seconds_per_byte

    async def configure(
        self, *, baudrate: int | None = None, dtr: bool | None = None, rts: bool | None = None
    ) -> None:
        """Change the baud rate, DTR or RTS while the port stays open, as bootloaders ask.

        It first waits for what was written to leave, which takes as long as flow control holds
        that back. Unread input is kept, and what is not given stays as it is. A port that has no
        DTR or RTS, such as a pty, ignores them.

        It takes no turn on the device, so call it in a command or an exchange if other tasks
        write. A reconnect has the first settings again; `on_connect` can repeat the change.

        Args:
            baudrate: Bits a second.
            dtr: Whether DTR is asserted, as it is after opening.
            rts: Whether RTS is asserted, as it is after opening.

        Raises:
            trio.ClosedResourceError: The port is not open, or was closed meanwhile.
            OSError: The port cannot do that baud rate, and keeps the old one. Or it was unplugged.
            ValueError: Flow control drives that line.
        """
        if baudrate is not None:
            check_count("baudrate", baudrate)
        for line, level in (("dtr", dtr), ("rts", rts)):
            if level is not None:
                check_flag(line, level)
                self._unopened.check_is_ours_to_set(line)
        if self._stream is None:
            raise trio.ClosedResourceError(
                f"serial port {self._path} is not open yet: configure it inside open_device"
            )
        await self._stream.configure(baudrate, dtr, rts)


def _check_path(path: str) -> str:
    scheme, is_url, _ = path.partition("://")  # The rest may hold a password.
    if is_url:
        raise ValueError(
            f"Serial takes the path of a port on this machine, not a URL ({scheme}://). For a "
            "gateway, use TCP(host, port), and set the gateway to raw TCP rather than RFC 2217"
        )
    return path
