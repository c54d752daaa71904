"""UDS over DoIP, at `TCP(host, 13400)`: "response pending", refusals and a keep-alive.

    python examples/uds.py

Checked against the client of udsoncan 1.26 and the messages of doipclient 1.2, and run against
doip-server. Nothing is sent at the end: without the keep-alive, an ECU returns to its default
session by itself.
"""

import logging
import struct
from contextlib import AbstractAsyncContextManager, suppress
from math import inf
from typing import Unpack

import trio

from trio_commands import CommandOptions
from trio_commands.devices import (
    AwaitReply,
    Connect,
    ConnectionLost,
    Device,
    DeviceOptions,
    DeviceState,
    Exchange,
    Sized,
    open_device,
)

DOIP = Sized(lambda buffer: 8 + int.from_bytes(buffer[4:8]) if len(buffer) >= 8 else None)
ROUTING_REQUEST, ROUTING_RESPONSE, ROUTING_GRANTED = 0x0005, 0x0006, 0x10
ALIVE_REQUEST, ALIVE_RESPONSE = 0x0007, 0x0008
DIAGNOSTIC, ACK, NACK, HEADER_NACK = 0x8001, 0x8002, 0x8003, 0x0000
NACKS = NACK, HEADER_NACK, 0x8000  # The last is not in ISO 13400, but doip-server sends it.
OUR_ADDRESS = b"\x0e\x00"

POSITIVE, NEGATIVE, PENDING = 0x40, 0x7F, 0x78
SESSION_CONTROL, TESTER_PRESENT = 0x10, b"\x3e\x80"
# The services with a sub-function. Its top bit suppresses a positive response, not a negative one.
HAS_SUB_FUNCTION = bytes.fromhex("10 11 19 27 28 29 2c 31 3e 83 85 86 87")
NETWORK_DELAY = 0.2  # What we add to the times that the ECU promises.

logger = logging.getLogger(__name__)


class NegativeResponse(Exception):
    """The ECU refused. `code` says why."""

    def __init__(self, code: int) -> None:
        super().__init__(f"negative response {code:#04x}")
        self.code = code


class NotDelivered(Exception):
    """The request did not reach the ECU."""


def doip(kind: int, payload: bytes) -> bytes:
    return struct.pack(">BBHI", 0x02, 0xFD, kind, len(payload)) + payload  # Version 2, inverted.


def kind_of(frame: bytes) -> int:
    return int.from_bytes(frame[2:4])


def response_in(frame: bytes, address: int) -> bytes:
    """What that ECU tells us in the frame. Empty if the frame is anything else."""
    is_for_us = kind_of(frame) == DIAGNOSTIC and frame[8:12] == address.to_bytes(2) + OUR_ADDRESS
    return frame[12:] if is_for_us else b""


def service_of(response: bytes) -> int | None:
    match list(response[:3]):
        case [first, service, _] if first == NEGATIVE:
            return service
        case [first, *_] if first != NEGATIVE:
            return first - POSITIVE
    return None


def is_pending(response: bytes) -> bool:
    return response[:3:2] == bytes([NEGATIVE, PENDING])  # The service is between them.


def wants_no_response(message: bytes) -> bool:
    return message[0] in HAS_SUB_FUNCTION and message[1:2] >= b"\x80"


def describe_nack(frame: bytes) -> str:
    code = int.from_bytes(frame[12:13] if kind_of(frame) == NACK else frame[8:])
    what = "header" if kind_of(frame) == HEADER_NACK else "message"
    return f"the gateway refused the {what}, with DoIP's NACK code {code:#04x}"


class Timing:
    """The seconds that the ECU may take: P2 at first, and P2* after each "pending"."""

    def __init__(self, watchdog: float) -> None:
        self.watchdog = watchdog  # We wait for this long even if P2 is shorter.
        self.p2, self.p2_star = 0.05 + NETWORK_DELAY, 5 + NETWORK_DELAY
        self.pending_until: dict[int | None, float] = {}  # By service.

    def note(self, response: bytes) -> None:
        """This sees every response, even one that no request waits for."""
        service, now = service_of(response), trio.current_time()
        self.pending_until[service] = now + self.p2_star if is_pending(response) else -inf
        if service == SESSION_CONTROL and len(response) >= 6:
            p2, p2_star = struct.unpack_from(">HH", response, 2)
            self.p2 = p2 / 1000 + NETWORK_DELAY
            self.p2_star = max(p2_star / 100, 5) + NETWORK_DELAY

    def is_busy_with(self, service: int) -> bool:
        return trio.current_time() < self.pending_until.get(service, -inf)


class Ecu:
    def __init__(self, device: Device, address: int, timing: Timing) -> None:
        self.device, self.address, self.timing = device, address, timing
        self._kept_alive_at = -inf

    async def request(self, message: bytes, *, time_limit: float | None = None) -> bytes:
        """Returns the positive response.

        If the message suppresses that, as `10 83` does, this returns `b""` once the gateway has
        acknowledged it, and a refusal by the ECU goes to `device.events`. `time_limit` ends a
        "pending" that goes on for ever, and is twelve times P2* by default.
        """
        if not message:
            raise ValueError("the message is empty: it must start with a service")
        options: CommandOptions = {
            "name": f"service {message[0]:#x}",
            "time_limit": 12 * self.timing.p2_star if time_limit is None else time_limit,
        }
        if wants_no_response(message):  # A refusal must not answer the next request.
            options["delay_before_next"] = self.timing.p2
        async with self.device.exchange(claim=lambda frame: True, **options) as x:
            if self.timing.is_busy_with(message[0]):  # Or that response would answer this request.
                raise NotDelivered("the last request for this service is still pending: ask later")
            frame = await self._last_frame_for(message, x)
        if kind_of(frame) in NACKS:
            raise NotDelivered(describe_nack(frame))
        response = response_in(frame, self.address)
        if response and response[0] == NEGATIVE:
            raise NegativeResponse(response[2])
        return response

    async def _last_frame_for(self, message: bytes, x: Exchange) -> bytes:
        is_acknowledged = False

        def is_ours(frame: bytes) -> bool:
            nonlocal is_acknowledged
            if kind_of(frame) in (ACK, *NACKS) and not is_acknowledged:
                is_acknowledged = True  # Any later ones are for the keep-alive.
                return True
            return service_of(response_in(frame, self.address)) == message[0]

        def is_last(frame: bytes) -> bool:
            if kind_of(frame) in NACKS:  # If it may be a keep-alive's, our response stays owed.
                return trio.current_time() > self._kept_alive_at + self.timing.watchdog
            if kind_of(frame) == ACK:
                return wants_no_response(message)
            return not is_pending(response_in(frame, self.address))

        x.command.reset_watchdog(max(self.timing.watchdog, self.timing.p2))
        await x.send(self._addressed(message), accept=is_ours, is_last=is_last)
        while not (is_last(frame := await x.receive()) or kind_of(frame) in NACKS):
            if kind_of(frame) != ACK:
                x.command.reset_watchdog(self.timing.p2_star)
        return frame

    async def keep_alive(self, every: float = 2) -> None:
        """Run this in a task, to keep the session and the connection. It reads `device.events`."""
        while True:
            await self.device.wait_for(DeviceState.READY)  # Routing must be active first.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_connection_alive, every)
                await self.device.wait_for(DeviceState.CONNECTING)
                nursery.cancel_scope.cancel()

    async def _keep_connection_alive(self, every: float) -> None:
        while True:
            with trio.move_on_after(every):
                async for frame in self.device.events:
                    if kind_of(frame) == ALIVE_REQUEST:
                        await self._send_now(doip(ALIVE_RESPONSE, OUR_ADDRESS))
                    elif kind_of(frame) != ACK:
                        logger.warning("no request was waiting for %s", frame.hex(" "))
            await self._send_now(self._addressed(TESTER_PRESENT))

    async def _send_now(self, frame: bytes) -> None:
        """It cannot wait for its turn, since an erase may take longer than the session lasts."""
        self._kept_alive_at = trio.current_time()
        with suppress(ConnectionLost):  # The requests report a lost connection.
            await self.device.send_now(frame)

    def _addressed(self, message: bytes) -> bytes:
        return doip(DIAGNOSTIC, OUR_ADDRESS + self.address.to_bytes(2) + message)


async def activate_routing(ecu: Ecu) -> None:
    response = await ecu.device.request(doip(ROUTING_REQUEST, OUR_ADDRESS + bytes(5)))
    if kind_of(response) in NACKS:
        raise ConnectionRefusedError(describe_nack(response))
    if (code := response[12]) != ROUTING_GRANTED:
        raise ConnectionRefusedError(f"routing was denied with code {code:#04x}")


def open_ecu(
    connect: Connect, address: int, *, watchdog: float = 1, **options: Unpack[DeviceOptions]
) -> AbstractAsyncContextManager[Ecu]:
    """`address` is the ECU's own, not a group's. `watchdog` and `options` go to `open_device`."""
    timing = Timing(watchdog)

    def is_event(frame: bytes) -> bool:
        """Nearly all frames are events, unless a request takes them."""
        timing.note(response_in(frame, address))
        return kind_of(frame) not in (ROUTING_RESPONSE, *NACKS)

    return open_device(
        connect,
        DOIP,
        watchdog=watchdog,
        resync=AwaitReply(lost_after=5),
        is_event=is_event,
        driver=lambda device: Ecu(device, address, timing),
        on_connect=activate_routing,
        **options,
    )


async def main() -> None:
    from simulators.doip_ecu import DoipEcu

    async with open_ecu(DoipEcu().wire.connect, 0x1001) as ecu, trio.open_nursery() as nursery:
        nursery.start_soon(ecu.keep_alive)
        print("programming session:", (await ecu.request(b"\x10\x02")).hex(" "))
        print("erased:", (await ecu.request(b"\x31\x01\xff\x00")).hex(" "))
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
