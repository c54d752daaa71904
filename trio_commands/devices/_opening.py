"""`open_device`, and the checks of its arguments."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from trio_commands._common.callables import check_callable, check_plain, refuses_timeout
from trio_commands._common.quantities import check_duration, check_flag
from trio_commands._processor.supervision import ProcessorPlan
from trio_commands.devices._device import Device
from trio_commands.devices._hooks import hooks_in
from trio_commands.devices._io.addresses import TCP
from trio_commands.devices._io.driver import UNNAMED
from trio_commands.devices._io.serial import Serial
from trio_commands.devices._io.transports import Connect
from trio_commands.devices._lifetime import Lifetime, is_address
from trio_commands.devices._protocol.cutters import Framing
from trio_commands.devices._protocol.entries import FrameTest
from trio_commands.devices._protocol.framing import Datagrams
from trio_commands.devices._protocol.resync import AwaitReply, Resync, Tagged, policy_of
from trio_commands.devices._protocol.vocabulary import Settings

if TYPE_CHECKING:  # Before Python 3.13, only type checkers know of a default.
    from typing_extensions import TypeVar as TypeVarWithDefault

    D = TypeVarWithDefault("D", default=Device)
else:
    D = TypeVar("D")
_DEFAULT_RESYNC = AwaitReply()


def _itself(device: Device) -> Any:
    return device


class DeviceOptions(TypedDict, total=False):
    """The keywords of `open_device` that a driver passes on unchanged.

    They describe the link and the program, and not the protocol::

        def open_bath(connect: Connect, **options: Unpack[DeviceOptions]):
            return open_device(connect, LINES, watchdog=1, on_close=heater_off, **options)

    Attributes:
        wait: If False, enter the block at once, and connect in the background.
        gap: The longest silence inside a frame, in seconds. The default is 0.05.
        echo: Whether all that we write comes back, as from some RS-485 adapters.
        concurrency: How many requests may be in flight. The default is 1.
        max_pending: How many requests may wait in the queue. The default is 100,000.
        delay_before_next: Seconds after each request's end in which no other starts.
        recover_timeout: Seconds that a request waits for the device to be ready. The default is 5.
        close_within: Seconds that `on_close` may take, or `math.inf`. The default is 30.
        name: What logs, errors and timelines call the device. By default, its address.
        record: A file to append all that crosses the wire to, for `FakeDevice.replaying`.
    """

    wait: bool
    gap: float
    echo: bool
    concurrency: float
    max_pending: float
    delay_before_next: float
    recover_timeout: float
    close_within: float
    name: str | None
    record: str | os.PathLike[str] | None


@refuses_timeout
def open_device(
    connect: Connect,
    framing: Framing,
    *,
    watchdog: float,
    resync: Resync = _DEFAULT_RESYNC,
    is_event: FrameTest | None = None,
    is_reset: FrameTest | None = None,
    driver: Callable[[Device], D] = _itself,
    on_connect: Callable[[D], object] | Sequence[Callable[[D], object]] | None = None,
    on_close: Callable[[D], object] | Sequence[Callable[[D], object]] | None = None,
    wait: bool = True,
    gap: float = 0.05,
    echo: bool = False,
    tag_of: Callable[[bytes], Hashable] | None = None,
    concurrency: float = 1,
    max_pending: float = 100_000,
    delay_before_next: float = 0,
    recover_timeout: float = 5,
    close_within: float = 30,
    name: str | None = None,
    record: str | os.PathLike[str] | None = None,
) -> AbstractAsyncContextManager[D, None]:
    r"""Open a `Device`, which stays connected until the `async with` block ends.

    ::

        async def heater_off(bath):
            await bath.send(b"OUT_MODE_05 0")

        port, lines = Serial("/dev/ttyUSB0", baudrate=9600), Delimited(b"\r\n", send=b"\r")
        resync = AwaitReply(lost_after=2)
        async with open_device(port, lines, watchdog=1, resync=resync, on_close=heater_off) as bath:
            print(await bath.request(b"IN_PV_00"))

    Args:
        connect: `TCP`, `UDP` or `Serial`; or an async function that returns a `trio.abc.Stream`,
            a `trio.abc.Channel` of bytes or an AnyIO byte stream. It is called for each connection.
        framing: `Delimited`, `Sized`, `Silence`, `Datagrams`, or a `Framing` of your own.
        watchdog: Seconds that a request may take, unless it says otherwise.
        resync: How to get back in step when a reply is owed that nobody waits for: `AwaitReply`,
            `Marker`, `Reconnect` or `Tagged`. The default waits for it, for ever if it was lost.
        is_event: True for a frame that the device sends unasked, which goes to `Device.events`.
        is_reset: True for a boot banner. That is an event too, fails the active request, lets
            what is owed be forgotten, and has `on_connect` run again.
        driver: A plain function or a class, which is called once with the `Device`, before it
            connects. The block, `on_connect` and `on_close` then get the result, not the device.
        on_connect: Called with the device after each connection or reset, and before any other
            request but urgent ones. It may be async, or return its requests in a list or a
            generator. A list of such functions is run in order, and stops at the first failure.
        on_close: Makes the device safe, and must be harmless to repeat. If the device ever
            connected, `on_close` is called like `on_connect`, however the block ends, and after
            SIGTERM, SIGHUP or SIGQUIT. Its requests are urgent, and nothing can cancel it. It waits
            for its turn for at most one watchdog or 2 s. After a `CommandError` other than
            `RecoveryError` it is run again, three times in all. Give a list, and each function is
            run and tried again whatever became of the others. If several fail, their errors come
            in an `ExceptionGroup`.
        wait: If False, enter the block at once, and retry the first connection like any other.
        gap: The longest silence inside a frame in normal running. It is also how long the device
            listens after connecting, before it writes, except under `Tagged()` with no `is_reset`.
        echo: Whether all that we write comes back, as from an RS-485 adapter or a modem.
        tag_of: Gives the address or id that a request and its reply both carry. An owed reply
            then holds up only its own tag. It needs `AwaitReply`.
        concurrency: How many requests may be in flight. Above 1 needs `tag_of` or `Tagged()`. With
            `tag_of` and 1, the wire is taken to be half duplex: a cancelled request keeps it until
            its reply has ended, and `delay_before_next` counts from the last byte of any reply.
        max_pending: How many requests may wait in the queue.
        delay_before_next: Seconds after each request's end in which no other starts.
        recover_timeout: Seconds that a request waits for the device to be ready.
        close_within: Seconds that `on_close` may take, or `math.inf`. The functions of a list share
            them equally, but each one's first run gets at least one watchdog.
        name: What logs and timelines call it. By default its address or path, or `"device"`.
        record: A file to append all that crosses the wire to, for `FakeDevice.replaying`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The arguments do not fit together, or another device is recording to that file.
        OSError: The file for `record` cannot be opened.
        TimeoutError: With `wait`, the first `connect` took longer than 60 s.
        Exception: With `wait`, whatever the first `connect` or `on_connect` raised; and at the
            end, whatever `on_close` raised, unless another error is on its way out.
    """
    set_up, switch_off = hooks_in("on_connect", on_connect), hooks_in("on_close", on_close)
    settings = Settings(
        framing=framing,
        watchdog=watchdog,
        policy=policy_of(resync),
        is_event=is_event,
        is_reset=is_reset,
        tag_of=tag_of,
        gap=check_duration("gap", gap),
        echo=check_flag("echo", echo),
        recover_timeout=check_duration("recover_timeout", recover_timeout),
        has_on_connect=bool(set_up),
        concurrency=concurrency,
    )
    address = str(connect) if is_address(connect) else UNNAMED
    plan = ProcessorPlan(watchdog, concurrency, max_pending, delay_before_next, name, address)
    check_plain("driver", driver)
    _check_types(connect, settings)
    _check_fit(connect, settings, resync)
    if record is not None and not isinstance(record, (str, os.PathLike)):
        raise TypeError(f'record must be a path, such as "bath.jsonl", not {record!r}')
    if not check_duration("close_within", close_within):
        raise ValueError("close_within must be above 0 seconds, or on_close could not run")
    waits = check_flag("wait", wait)
    return Lifetime(
        connect, settings, plan, driver, set_up, switch_off, waits, record, close_within
    ).open()


def _check_types(connect: object, settings: Settings) -> None:
    if isinstance(connect, str):
        raise TypeError("connect is no string: use TCP(host, port), Serial(...) or scpi.Visa(...)")
    check_callable("connect", connect)
    framing = settings.framing
    if isinstance(framing, type) or not isinstance(framing, Framing):
        raise TypeError(f'framing must be something like Delimited(b"\\n"), not {framing!r}')
    for role in ("is_event", "is_reset", "tag_of"):
        if getattr(settings, role) is not None:
            check_plain(role, getattr(settings, role))


def _check_fit(connect: object, settings: Settings, resync: Resync) -> None:
    if settings.gap == inf:
        raise ValueError("gap must be finite: the device listens for that long before it writes")
    if settings.tag_of is not None and not isinstance(resync, AwaitReply):
        raise ValueError("tag_of needs resync=AwaitReply(...), which knows what each tag owes")
    if settings.concurrency > 1 and settings.tag_of is None and not isinstance(resync, Tagged):
        raise ValueError(
            "concurrency above 1 needs tag_of= or resync=Tagged(), to tell the replies apart"
        )
    if settings.concurrency > 1 and isinstance(resync, Tagged) and settings.policy.lost_after:
        raise ValueError("lost_after is for a peer that serves in turn, and needs concurrency=1")
    if isinstance(settings.framing, Datagrams) and settings.echo:
        raise ValueError("echo=True is for byte streams: declare an echoed datagram with is_event")
    if isinstance(settings.framing, Datagrams) and isinstance(connect, (TCP, Serial)):
        raise ValueError(f"{connect!r} has no datagrams: use Delimited, Sized or Silence")
