"""Erase an ECU's flash over UDS: it answers "response pending", and needs a keep-alive."""

import trio

from trio_commands.devices import Sized, open_device
from trio_commands.testing import FakeDevice

P2, P2_STAR = 0.5, 5  # How long an ECU may take to reply: at first, and after "pending".
LENGTH_FIRST = Sized(lambda buffer: 1 + buffer[0])  # Stands in for ISO-TP or DoIP.
TESTER_PRESENT = b"\x3e\x80"  # 0x80 asks for no reply.
PROGRAMMING_SESSION = b"\x10\x02"
ERASE_MEMORY = b"\x31\x01\xff\x00"


class NegativeResponse(Exception):
    pass


def framed(message):
    return bytes([len(message)]) + message


def is_final(frame):
    return not (frame[1] == 0x7F and frame[3] == 0x78)


async def service(ecu, request):
    async with ecu.exchange(time_limit=60) as x:  # So that "pending" cannot go on for ever.
        await x.send(framed(request), is_last=is_final)
        while not is_final(frame := await x.receive()):
            print("response pending")
            x.command.reset_watchdog(P2_STAR)
    if frame[1] == 0x7F:
        raise NegativeResponse(f"code {frame[3]:#04x}")
    return frame[1:]


async def keep_alive(ecu):
    while True:
        await trio.sleep(0.8)
        await ecu.send_now(framed(TESTER_PRESENT))  # It cannot wait until the erase is over.


async def main():
    async with trio.open_nursery() as nursery:
        wire = fake_ecu(nursery)
        async with open_device(wire.connect, LENGTH_FIRST, watchdog=P2) as ecu:
            await service(ecu, PROGRAMMING_SESSION)
            nursery.start_soon(keep_alive, ecu)
            print("erased:", (await service(ecu, ERASE_MEMORY)).hex(" "))
            nursery.cancel_scope.cancel()
    print("keep-alives:", wire.received.count(framed(TESTER_PRESENT)))


def fake_ecu(nursery):
    async def erase():
        for _ in range(3):
            wire.emit(framed(b"\x7f\x31\x78"))
            await trio.sleep(1)
        wire.emit(framed(b"\x71\x01\xff\x00"))

    def respond(request):
        if request == framed(ERASE_MEMORY):
            nursery.start_soon(erase)
        return framed(b"\x50\x02") if request == framed(PROGRAMMING_SESSION) else None

    wire = FakeDevice(respond, LENGTH_FIRST)
    return wire


if __name__ == "__main__":
    trio.run(main)
