"""Modbus units in memory. They share no code with the module under test."""

import struct
from collections import defaultdict

import trio
from pymodbus.framer import FramerRTU

from trio_commands.devices import Serial, Sized
from trio_commands.modbus import open_modbus
from trio_commands.testing import FakeDevice

MODES = ["tcp", "rtu", "ascii"]
SERIAL_MODES = MODES[1:]
VENDORS = 0x41  # Its reply is the code and two bytes, as often as the fourth byte says.
MBAP = Sized(lambda buffer: 6 + int.from_bytes(buffer[4:6]) if len(buffer) >= 6 else None)


def with_crc(data):
    return data + FramerRTU.compute_CRC(data).to_bytes(2)


def _size_of_rtu_request(buffer):
    if len(buffer) < 4:
        return None
    count_at = {15: 6, 16: 6, 23: 10}.get(buffer[1])
    if count_at is None:
        return {17: 4, 22: 10}.get(buffer[1], 8)
    return count_at + 3 + buffer[count_at] if len(buffer) > count_at else None


REQUESTS = {
    "tcp": MBAP,
    "rtu": Sized(_size_of_rtu_request),
    "ascii": Sized(lambda buffer: buffer.find(b"\n") + 1 or None),
}


def wrap(mode, body, id=b"\0\0"):
    """A body is the unit, and then the message."""
    if mode == "tcp":
        return id + struct.pack(">HH", 0, len(body)) + body
    if mode == "rtu":
        return with_crc(body)
    return f":{body.hex()}{-sum(body) % 256:02x}\r\n".upper().encode()


def unwrap(mode, frame):
    if mode == "ascii":
        return bytes.fromhex(frame[1:-4].decode())
    return frame[6:] if mode == "tcp" else frame[:-2]


class Units:
    """Register n starts out holding n, and coils are off. Addresses from 60000 are refused."""

    def __init__(self, mode, alive=(1, 2, 3), **options):
        self.mode, self.alive = mode, set(alive)
        self.registers, self.coils = defaultdict(dict), defaultdict(dict)
        self.asked, self.times = [], []  # The body of each request, and when it came.
        self.script = []  # Lists of bodies in hexadecimal, to send in place of the next replies.
        self.acknowledges_next = False  # Whether code 5 comes before the next reply.
        self.wire = FakeDevice(self.respond, REQUESTS[mode], **options)

    def port(self, baudrate):
        class Port(Serial):
            __call__ = staticmethod(self.wire.connect)

        return Port("in memory", baudrate=baudrate)

    def open(self, baudrate=None, **options):
        connect = self.wire.connect if baudrate is None else self.port(baudrate)
        return open_modbus(connect, mode=self.mode, **options)

    def respond(self, frame):
        body = unwrap(self.mode, frame)
        self.asked.append(body)
        self.times.append(trio.current_time())
        if self.script:
            return [wrap(self.mode, bytes.fromhex(each), frame[:2]) for each in self.script.pop(0)]
        if body[0] not in self.alive:
            return None
        messages = [self.serve(body[0], body[1:])]
        if self.acknowledges_next:
            messages.insert(0, bytes([body[1] | 0x80, 5]))
            self.acknowledges_next = False
        return [wrap(self.mode, body[:1] + message, frame[:2]) for message in messages]

    def serve(self, unit, message):
        function, registers, coils = message[0], self.registers[unit], self.coils[unit]
        if function == VENDORS:
            return message[:3] * message[4]
        if function not in (1, 2, 3, 4, 5, 6, 15, 16):
            return bytes([function | 0x80, 1])
        address, number = struct.unpack_from(">HH", message, 1)
        span = range(address, address + number)
        if address >= 60000:
            return bytes([function | 0x80, 2])
        if function <= 2:
            bits = sum(coils.get(at, 0) << at - address for at in span)
            return bytes([function, size := (number + 7) // 8]) + bits.to_bytes(size, "little")
        if function <= 4:
            values = (registers.get(at, at) for at in span)
            return struct.pack(f">BB{number}H", function, 2 * number, *values)
        if function == 5:
            coils[address] = number == 0xFF00
        elif function == 6:
            registers[address] = number
        elif function == 15:
            bits = int.from_bytes(message[6:], "little")
            coils.update((at, bits >> at - address & 1) for at in span)
        else:
            registers.update(zip(span, struct.unpack(f">{number}H", message[6:]), strict=True))
        return message[:5]
