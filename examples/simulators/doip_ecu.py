"""An ECU that speaks UDS over DoIP."""

import trio

from trio_commands.devices import Sized
from trio_commands.testing import FakeDevice

ECU, TESTER = b"\x10\x01", b"\x0e\x00"
LONGEST_MESSAGE = 4095


def packet(kind: int, payload: bytes) -> bytes:
    return b"\x02\xfd" + kind.to_bytes(2) + len(payload).to_bytes(4) + payload


def diagnostic(message: bytes, source: bytes = ECU, target: bytes = TESTER) -> bytes:
    return packet(0x8001, source + target + message)


class DoipEcu:
    """It is slow to erase. Reading an identifier gives that identifier."""

    def __init__(self, erase_time: int = 3) -> None:
        framing = Sized(lambda buffer: 8 + int.from_bytes(buffer[4:8]) if buffer[7:8] else None)
        self.wire = FakeDevice(self._respond, framing)
        self.erase_time = erase_time
        self.p2_star, self.pending_every = 5, 1
        self.reaction_time = 0.0
        self.routing_code = 0x10
        self.refuses_keep_alives = False

    async def _respond(self, frame: bytes) -> bytes | None:
        match int.from_bytes(frame[2:4]):
            case 0x0005:
                return packet(0x0006, b"\x0e\x00\x10\x01%c\0\0\0\0" % self.routing_code)
            case 0x0008:
                return None
            case 0x8001:
                return await self._route(frame[10:12], frame[12:])
        return packet(0x0000, b"\x01")

    async def _route(self, target: bytes, request: bytes) -> bytes | None:
        if target != ECU or len(request) > LONGEST_MESSAGE:
            return packet(0x8003, target + TESTER + (b"\x03" if target != ECU else b"\x04"))
        self.wire.emit(packet(0x8002, ECU + TESTER + b"\0"))
        await trio.sleep(self.reaction_time)
        response = await self._serve(request)
        return response and diagnostic(response)

    async def _serve(self, request: bytes) -> bytes | None:
        match list(request):
            case [0x10, 0x01 | 0x02 | 0x03 as session]:
                return b"\x50%c\x00\x32" % session + (100 * self.p2_star).to_bytes(2)
            case [0x10, 0x81 | 0x82 | 0x83]:
                return None
            case [0x10, _]:
                return b"\x7f\x10\x12"
            case [0x22, _, _]:
                return b"\x62" + request[1:] * 2
            case [0x31, 0x01 | 0x81, 0xFF, 0x00]:
                for _ in range(0, self.erase_time, self.pending_every):
                    self.wire.emit(diagnostic(b"\x7f\x31\x78"))
                    await trio.sleep(self.pending_every)
                return b"\x71\x01\xff\x00"  # After "pending", no response is suppressed.
            case [0x3E, 0x00]:
                return b"\x7e\x00"
            case [0x3E, 0x80]:
                return b"\x7f\x3e\x22" if self.refuses_keep_alives else None
        return b"\x7f%c\x11" % request[0]
