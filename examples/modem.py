"""An AT modem: replies of several lines, unsolicited lines between them, and the SMS prompt."""

import trio

from trio_commands.devices import Delimited, Sized, open_device
from trio_commands.testing import FakeDevice


class ModemError(Exception):
    pass


def is_unsolicited(line):
    return line == b"" or line.startswith((b"RING", b"+CMTI:", b"+CREG:"))


def is_final(line):
    return line in (b"OK", b"ERROR") or line.startswith((b"+CME ERROR", b"+CMS ERROR"))


async def read_reply(x):
    lines = []
    while not is_final(line := await x.receive()):
        lines.append(line)
    if line != b"OK":
        raise ModemError(line.decode())
    return lines


async def registration(modem):
    # "+CREG:" also comes unasked, so this exchange claims it.
    async with modem.exchange(claim=lambda line: line.startswith(b"+CREG:")) as x:
        await x.send(b"AT+CREG?", is_last=is_final)
        return (await read_reply(x))[-1]


async def send_sms(modem, number, text):
    if set(text) & set(b"\r\x1a\x1b"):
        raise ValueError("CR would bring another prompt, and Ctrl-Z or Escape end the message")
    async with modem.exchange(prompt=b"> ", watchdog=60) as x:
        await x.send(b'AT+CMGS="%s"' % number, is_last=is_final)
        if (line := await x.receive()) != b"> ":
            raise ModemError(line.decode())
        await x.send(text + b"\x1a", raw=True, is_last=is_final)
        return (await read_reply(x))[0]


async def main():
    lines = Delimited(b"\r\n", send=b"\r")
    async with open_device(
        fake_modem().connect, lines, watchdog=1, is_event=is_unsolicited
    ) as modem:
        print("signal:", await modem.request_until(b"AT+CSQ", is_final))
        print("registration:", await registration(modem))
        print("sent:", await send_sms(modem, b"+15555550100", b"The bath is warm"))
    print("unsolicited:", [line async for line in modem.events if line])


def fake_modem():
    def respond(request):
        if request.endswith(b"\x1a"):
            return b'\r\n+CMTI: "SM",3\r\n\r\n+CMGS: 7\r\n\r\nOK\r\n'
        return {
            b"AT+CSQ\r": b"\r\n+CSQ: 21,0\r\n\r\nRING\r\n\r\nOK\r\n",
            b"AT+CREG?\r": b"\r\n+CREG: 0,1\r\n\r\nOK\r\n",
        }.get(request, b"\r\n> " if request.startswith(b"AT+CMGS=") else b"\r\nERROR\r\n")

    def size_of(buffer):
        return next((n for n, byte in enumerate(buffer, 1) if byte in b"\r\x1a"), None)

    return FakeDevice(respond, Sized(size_of))


if __name__ == "__main__":
    trio.run(main)
