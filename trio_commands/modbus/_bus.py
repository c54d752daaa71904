"""`open_modbus`: the settings of a device that speaks Modbus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, Literal, Unpack

from trio_commands import CommandOptions
from trio_commands.devices import (
    TCP,
    AwaitReply,
    Connect,
    Device,
    DeviceOptions,
    Serial,
    Tagged,
    open_device,
)
from trio_commands.modbus._echoes import DoubtedLine
from trio_commands.modbus._envelopes import Ascii, Rtu, Tcp
from trio_commands.modbus._functions import whole_number
from trio_commands.modbus._lines import Line, SerialLine, TcpLine
from trio_commands.modbus._overtaking import WriteOrder
from trio_commands.modbus._unit import BusSettings, Unit

SERIAL_WATCHDOG, LEAST_SERIAL_LOST_AFTER = 1.0, 3.0
TCP_WATCHDOG, LEAST_TCP_LOST_AFTER = 3.0, 5.0  # mbusd tries a dead unit for about 2 s.
USUAL_GAP = 0.05
BYTES_OF_PAUSE, SHORTEST_PAUSE = 3.5, 0.00175  # Between frames, as the serial-line standard says.


class Bus:
    """The units behind one connection. Get one from `open_modbus`.

    Attributes:
        device: The `Device` underneath, for its `state` and its `processor`.
    """

    def __init__(self, settings: BusSettings) -> None:
        self.device = settings.device
        self._settings = settings

    def unit(
        self,
        address: int,
        *,
        word_order: Literal["big", "little"] = "big",
        **options: Unpack[CommandOptions],
    ) -> Unit:
        """One of the units. This sends nothing.

        Args:
            address: From 0 to 255. In RTU and ASCII, 0 is a broadcast: it takes only writes, gets
                no reply, and is followed by a pause of 0.1 s.
            word_order: `"little"` reverses the registers within each number of a struct.
            options: The defaults of its calls. See `CommandOptions`.

        Raises:
            ValueError: `address` or `word_order` is out of range.
        """
        address = whole_number("a unit's address", address, 0, 255)
        if word_order not in ("big", "little"):
            raise ValueError(f'word_order must be "big" or "little", not {word_order!r}')
        if unknown := options.keys() - CommandOptions.__optional_keys__:
            cure = "give watchdog= instead" if min(unknown) == "timeout" else "see CommandOptions"
            raise TypeError(f"unknown option {min(unknown)!r}: {cure}")
        return Unit(self._settings, address, word_order, options)


Hook = Callable[[Bus], object]
LineMaker = Callable[[Device], Line]


def open_modbus(
    connect: Connect,
    *,
    mode: Literal["tcp", "rtu", "ascii"] | None = None,
    watchdog: float | None = None,
    lost_after: float | None = None,
    read_retries: int = 0,
    on_connect: Hook | Sequence[Hook] | None = None,
    on_close: Hook | Sequence[Hook] | None = None,
    **options: Unpack[DeviceOptions],
) -> AbstractAsyncContextManager[Bus]:
    """Open a `Bus`, which stays connected until the `async with` block ends.

    ::

        async def stop(bus):
            await bus.unit(4).write_coil(0, False)

        async with open_modbus(Serial("/dev/ttyUSB0", baudrate=9600), on_close=stop) as bus:
            volts, amps = await bus.unit(1).read_struct(0, "ff", input=True)

    In RTU and ASCII, an urgent call waits up to one watchdog for the wire, unless it gives
    `start_within`. Unless `echo` is given, a write that comes before any read may be preceded by
    a read of register 0, which shows whether the adapter echoes.

    Args:
        connect: As for `open_device`.
        mode: By default `"tcp"` for `TCP` and `"rtu"` for `Serial`. Any mode works over any
            `connect`, such as `"rtu"` through a plain TCP-to-serial gateway.
        watchdog: Seconds that a unit may take to answer: by default 3 on TCP, and 1 in RTU and
            ASCII. On a serial port, the time that the request and its reply spend on the wire is
            added.
        lost_after: Seconds after a request until its missing reply is given up.
            In RTU and ASCII, that unit's next request waits until then, and a later reply can
            answer the next read of the same size. The default is three watchdogs, and at least 3.
            On TCP, the next request to any unit waits, so that requests do not pile up in a
            gateway. The default is the watchdog and 2 more, and at least 5. With a `concurrency`
            above 1, it must be 0 or left out.
        read_retries: How often a read is tried again after it has passed its watchdog or lost its
            connection, unless it is urgent. No write is ever sent twice, nor is any `request`.
        on_connect: As for `open_device`, but it is given the bus.
        on_close: As for `open_device`, but it is given the bus. List one function for each unit.
        options: See `DeviceOptions`. `concurrency` is 1 unless given, since many PLCs take no
            more, and above 1 it needs `"tcp"`.

    Raises:
        ValueError: `mode` is needed or unknown, or the arguments do not fit together.
        Exception: As for `open_device`.
    """

    retries = whole_number("read_retries", read_retries, 0, inf)
    mode = mode or _usual_mode(connect)
    if watchdog is None:
        watchdog = TCP_WATCHDOG if mode == "tcp" else SERIAL_WATCHDOG
    if mode == "tcp":
        make_line, settings = _tcp_line(watchdog, lost_after, options)
    elif mode in ("rtu", "ascii"):
        make_line, settings = _serial_line(connect, mode, watchdog, lost_after, options)
    else:
        raise ValueError(f'mode must be "tcp", "rtu" or "ascii", not {mode!r}')

    def make_bus(device: Device) -> Bus:
        return Bus(BusSettings(device, make_line(device), WriteOrder(device), watchdog, retries))

    settings |= {"watchdog": watchdog, "on_connect": on_connect, "on_close": on_close}
    return open_device(connect, driver=make_bus, **settings, **options)


def _usual_mode(connect: Connect) -> Literal["tcp", "rtu"]:
    if isinstance(connect, str):
        raise TypeError("connect is no string: use TCP(host, port) or Serial(path, baudrate=...)")
    if not isinstance(connect, (TCP, Serial)):
        raise ValueError('give mode="tcp", "rtu" or "ascii": only TCP and Serial imply one')
    return "tcp" if isinstance(connect, TCP) else "rtu"


def _tcp_line(
    watchdog: float, lost_after: float | None, options: DeviceOptions
) -> tuple[LineMaker, dict[str, Any]]:
    is_one_at_a_time = options.get("concurrency", 1) == 1
    if lost_after is None:
        lost_after = max(watchdog + 2, LEAST_TCP_LOST_AFTER) if is_one_at_a_time else 0
    envelope, resync = Tcp(), Tagged(lost_after=lost_after)
    return lambda device: TcpLine(device, envelope), {"framing": envelope.framing, "resync": resync}


def _serial_line(
    connect: Connect, mode: str, watchdog: float, lost_after: float | None, options: DeviceOptions
) -> tuple[LineMaker, dict[str, Any]]:
    if options.get("concurrency", 1) != 1:
        raise ValueError(f'concurrency above 1 needs mode="tcp": in {mode!r}, units share one wire')
    envelope = Rtu() if mode == "rtu" else Ascii()
    per_byte = connect.seconds_per_byte if isinstance(connect, Serial) else 0
    least_pause = max(BYTES_OF_PAUSE * per_byte, SHORTEST_PAUSE) if per_byte else 0
    pause = max(least_pause, options.get("delay_before_next", 0))
    options.setdefault("gap", max(USUAL_GAP, 2 * least_pause))
    if lost_after is None:
        lost_after = max(3 * watchdog, LEAST_SERIAL_LOST_AFTER)
    line = SerialLine if "echo" in options else DoubtedLine
    return lambda device: line(device, envelope, per_byte, watchdog, pause), {
        "framing": envelope.framing,
        "resync": AwaitReply(lost_after=lost_after),
        "tag_of": envelope.unit_of,
    }
