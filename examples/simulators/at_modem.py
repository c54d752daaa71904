"""A cellular modem with its factory settings, after V.250 and 3GPP 27.005."""

import re
from typing import NamedTuple

from trio_commands.devices import Sized
from trio_commands.testing import FakeDevice

COMMAND = re.compile(rb'D.*|&?[A-Z]\d*|\+(?:"[^"]*"|[^;])*|[^;]')  # One of several in a line.


class Message(NamedTuple):
    text: bytes
    pdu: bytes


class Refusal(Exception):
    """Its argument is the result code, which ends the command line."""


def request_size(buffer: bytearray) -> int | None:
    return next((size for size, byte in enumerate(buffer, 1) if byte in b"\r\x1a\x1b"), None)


def lines(*texts: bytes) -> bytes:
    return b"".join(b"\r\n%s\r\n" % text for text in texts)


def received(text: bytes) -> Message:
    """The text may hold only what is the same in ASCII and in GSM's alphabet."""
    bits = sum(byte << 7 * index for index, byte in enumerate(text))
    data = bits.to_bytes((7 * len(text) + 7) // 8, "little").hex().upper().encode()
    return Message(text, b"00040B915155550501F0000062101021000000%02X%s" % (len(text), data))


class FactoryModem:
    """It echoes, and takes and gives messages as PDUs, until it is told otherwise."""

    def __init__(self, pin: bytes | None = None) -> None:
        self.wire = FakeDevice(self._respond, Sized(request_size))
        self.pin = pin
        self.dial_result = b"BUSY"
        self.send_result = b'+CMGS: %d,"26/01/01,12:00:00+00"'  # The time is optional.
        self.sent: list[bytes] = []
        self.inbox = {3: received(b"OK")}
        self._start()

    def reboot(self) -> None:
        self._start()
        self.wire.emit(lines(b"RDY"))

    def _start(self) -> None:
        self.echoes, self.is_in_text_mode, self.is_at_prompt = True, False, False
        self.is_locked = self.pin is not None

    def _respond(self, request: bytes) -> bytes:
        echo = request if self.echoes else b""
        return echo + (self._take_text(request) if self.is_at_prompt else self._take_line(request))

    def _take_text(self, text: bytes) -> bytes:
        if text.endswith(b"\r"):
            return b"\r\n> "
        self.is_at_prompt = False
        if text.endswith(b"\x1b"):
            return lines(b"OK")
        if len(text[:-1]) > 160:
            return lines(b"+CMS ERROR: 305")
        self.sent.append(text[:-1])
        return lines(b'+CMTI: "SM",3', self.send_result % len(self.sent), b"OK")

    def _take_line(self, line: bytes) -> bytes:
        if not (found := re.search(rb"(?:AT|at)(.*)\r", line)):
            return b""
        # Outside of strings, case and spaces do not count.
        body = re.sub(
            rb'("[^"]*")|[^"]+', lambda m: m[1] or m[0].upper().replace(b" ", b""), found[1]
        )
        said: list[bytes] = []
        try:
            for command in COMMAND.findall(body):
                said += self._execute(command)
        except Refusal as refusal:
            return lines(*said, *refusal.args)
        return lines(*said) + (b"\r\n> " if self.is_at_prompt else lines(b"OK"))

    def _execute(self, command: bytes) -> list[bytes]:
        if command.startswith(b"+CMG"):
            return self._execute_for_sms(*command.partition(b"=")[::2])
        match command:
            case b"+CMEE=1" | b"&D2":
                pass
            case b"E0":
                self.echoes = False
            case b"+CSQ":
                return [b"+CSQ: 21,0", b"RING"]
            case b"+CREG?":
                return [b"+CREG: 0,1"]
            case b"+CPIN?":
                return [b"+CPIN: SIM PIN" if self.is_locked else b"+CPIN: READY"]
            case _ if self.is_locked and command.startswith(b"+CPIN="):
                if command != b'+CPIN="%s"' % self.pin:
                    raise Refusal(b"+CME ERROR: 16")
                self.is_locked = False
            case _:
                raise Refusal(self.dial_result if command.startswith(b"D") else b"ERROR")
        return []

    def _execute_for_sms(self, name: bytes, argument: bytes) -> list[bytes]:
        if self.is_locked:
            raise Refusal(b"+CMS ERROR: 311")
        if name == b"+CMGF" and argument in (b"0", b"1"):
            self.is_in_text_mode = argument == b"1"
            return []
        if name == b"+CMGS" and argument.startswith(b'"') == self.is_in_text_mode:
            self.is_at_prompt = True
            return []
        if name == b"+CMGR" and argument.isdigit():
            if int(argument) not in self.inbox:
                raise Refusal(b"+CMS ERROR: 321")
            return [b"+CMGR: " + self._shown(self.inbox[int(argument)])]
        if name == b"+CMGL" and argument == (b'"ALL"' if self.is_in_text_mode else b"4"):
            return [b"+CMGL: %d,%s" % (at, self._shown(each)) for at, each in self.inbox.items()]
        raise Refusal(b"+CMS ERROR: 305" if self.is_in_text_mode else b"+CMS ERROR: 304")

    def _shown(self, message: Message) -> bytes:
        if self.is_in_text_mode:  # Nothing marks the end of the text.
            return b'"REC READ","+15555550100",,"26/01/01,12:00:00+00"\r\n' + message.text
        length = len(message.pdu) // 2 - 1 - int(message.pdu[:2], 16)
        return b"1,,%d\r\n%s" % (length, message.pdu)
