"""An AT modem as it leaves the factory: echo on, PDU mode, and unsolicited lines at any time.

    python examples/modem.py

The set-up, the SMS dialogue and the PDUs are checked against python-gsmmodem 0.13, and the result
codes against the table in "AT Protocol" of github.com/gbmhunter/blog. New messages must go to the
modem's storage, as they do from the factory, and not straight to the port.
"""

import re
from contextlib import AbstractAsyncContextManager, suppress
from typing import Unpack

import trio

from trio_commands import CommandOptions
from trio_commands.devices import (
    AwaitReply,
    Connect,
    ConnectionLost,
    Delimited,
    Device,
    DeviceOptions,
    Exchange,
    open_device,
)

LINES = Delimited(b"\r\n", send=b"\r", skip_empty=True)
SUCCESS = re.compile(rb"OK|CONNECT( .*)?")
FAILURE = re.compile(rb"ERROR|\+CM[ES] ERROR:.*")
CALL_FAILURE = re.compile(rb"BUSY|NO CARRIER|NO ANSWER|NO DIAL ?TONE")
NOTIFICATION = re.compile(rb"RING|\+(CMTI|CLIP|CREG|CGREG|CEREG|CPIN):.*")  # Add your modem's.
BOOT_BANNER = b"RDY"  # This too depends on the make.
PROMPT, CTRL_Z, ESCAPE = b"> ", b"\x1a", b"\x1b"

EXTENDED_COMMAND = re.compile(rb"([+^#$%]\w+)[^;]*")  # Such as +CREG?, and its name.
CALL_COMMAND = re.compile(rb"(?<!&)[ADO]")  # Answer, dial, or go back online.
MIXES_IN_TEXT = re.compile(rb"\+CMG[SWC](?!=\?)|\+CMGF.*\+CMG[RL]")

CODINGS_OF_GSM = bytes.fromhex("00 10 11 12 13 f0 f1 f2 f3")
CODINGS_OF_UTF_16 = bytes.fromhex("08 18 19 1a 1b")
GSM_ALPHABET = (
    "@£$¥èéùìòÇ\nØø\rÅåΔ_ΦΓΛΩΠΨΣΘΞ\x1bÆæßÉ !\"#¤%&'()*+,-./0123456789:;<=>?"
    "¡ABCDEFGHIJKLMNOPQRSTUVWXYZÄÖÑÜ§¿abcdefghijklmnopqrstuvwxyzäöñüà"
)
GSM_ESCAPES = str.maketrans("\nΛ()/<=>¡e", "\f^{}\\[~]|€")


class ModemError(Exception):
    """The modem's result code was not a success, or its reply is of no use."""


def is_final(line: bytes) -> bool:
    return any(result.fullmatch(line) for result in (SUCCESS, FAILURE, CALL_FAILURE))


def is_unsolicited(line: bytes) -> bool:
    """A call can end during any command, and its NO CARRIER must not end that command too."""
    return bool(NOTIFICATION.fullmatch(line) or CALL_FAILURE.fullmatch(line))


async def read_reply(x: Exchange) -> list[bytes]:
    lines = []
    while not is_final(line := await x.receive()):
        lines.append(line)
    if not SUCCESS.fullmatch(line):
        raise ModemError(line.decode("latin-1"))
    return lines


async def ask(x: Exchange, command: bytes) -> list[bytes]:
    await x.send(command, is_last=is_final)
    return await read_reply(x)


def text_of(pdu: bytes) -> str:
    """Decode a received message, which is an SMS-DELIVER of 3GPP 23.040."""
    with suppress(IndexError, ValueError):
        message = pdu[1 + pdu[0] :]  # After the address of the service centre.
        if message[0] & 0x43:  # Its type, and whether it has a header.
            raise ModemError(f"not a received message of one part; use a PDU library: {pdu.hex()}")
        fields = message[3 + (message[1] + 1) // 2 :]  # After the address of the sender.
        coding, length, data = fields[1], fields[9], fields[10:]
        if coding in CODINGS_OF_UTF_16 and len(data) == length:
            return data.decode("utf-16-be")
        if coding in CODINGS_OF_GSM and len(data) == (7 * length + 7) // 8:
            bits = int.from_bytes(data, "little")
            text = "".join(GSM_ALPHABET[bits >> 7 * index & 0x7F] for index in range(length))
            return re.sub("(?s)\x1b(.)", lambda escape: escape[1].translate(GSM_ESCAPES), text)
    raise ModemError(f"the message is damaged, or is not text: {pdu.hex()}")


class Modem:
    """Unsolicited lines are in `device.events`."""

    def __init__(self, device: Device) -> None:
        self.device = device

    async def command(self, command: bytes, **options: Unpack[CommandOptions]) -> list[bytes]:
        """Returns the lines before the result code. Give a dial a long `watchdog`.

        Messages are read as PDUs, since a text such as "OK" would pass for the result code.
        """
        code = re.sub(rb'"[^"]*"| ', b"", command).upper().removeprefix(b"AT")
        if MIXES_IN_TEXT.search(code):
            raise ValueError(f"{command!r} mixes a message with commands: use send_sms or read_sms")
        names = set(EXTENDED_COMMAND.findall(code))
        is_call = bool(CALL_COMMAND.search(EXTENDED_COMMAND.sub(b"", code)))

        def is_ours(line: bytes) -> bool:
            return is_call if CALL_FAILURE.fullmatch(line) else line.partition(b":")[0] in names

        async with self.device.exchange(claim=is_ours, **options) as x:
            if names & {b"+CMGR", b"+CMGL"}:
                await ask(x, b"AT+CMGF=0")
            return await ask(x, command)

    async def read_sms(self, index: int) -> str:
        """The text of the message that the event `+CMTI: "SM",<index>` announced."""
        reply = b"\n".join(await self.command(b"AT+CMGR=%d" % index, watchdog=10))
        if not (found := re.search(rb"(?m)^\+CMGR:.*\n((?:[0-9A-Fa-f]{2}){2,})$", reply)):
            raise ModemError(f"there is no message at index {index}")
        return text_of(bytes.fromhex(found[1].decode()))

    async def send_sms(self, number: str, text: str) -> int:
        """Returns the message's reference. Once it has begun, cancelling does not call it back."""
        if not (re.fullmatch(r"\+?[0-9]+", number) and text.isascii() and text.isprintable()):
            raise ValueError("the number must be digits, and the text one line of ASCII")
        async with self.device.exchange(prompt=PROMPT, watchdog=60, name="send SMS") as x:
            await ask(x, b"AT+CMGF=1")  # Text mode. `set_up` cannot: the SIM may be locked then.
            await self._enter_message(x, number, text)
            reply = b"\n".join(await read_reply(x))
        if not (found := re.search(rb"\+CMGS: *([0-9]+)", reply)):  # A time may follow.
            raise ModemError(f"the message was sent, but has no reference: {reply!r}")
        return int(found[1])

    async def _enter_message(self, x: Exchange, number: str, text: str) -> None:
        try:
            # Shielded, since a modem that is left at its prompt takes all commands for text.
            with trio.fail_after(5, shield=True):
                await x.send(b'AT+CMGS="%s"' % number.encode(), is_last=is_final)
                while (line := await x.receive()) != PROMPT:
                    if is_final(line):
                        raise ModemError(line.decode("latin-1"))
                await x.send(text.encode() + CTRL_Z, raw=True, is_last=is_final)
        except (trio.TooSlowError, ConnectionLost) as error:
            # If the connection is lost, `set_up` does this on the next.
            with trio.CancelScope(shield=True), suppress(ConnectionLost):
                await self.device.send_now(ESCAPE, raw=True)
            if isinstance(error, trio.TooSlowError):
                raise ModemError("no prompt came") from None
            raise


async def set_up(modem: Modem) -> None:
    async with modem.device.exchange(watchdog=2) as x:
        await x.send(ESCAPE, raw=True)
        with trio.move_on_after(0.5):  # It answers only if it was left at its prompt.
            await x.receive()
        x.done()
    # Better than `echo=True`: this works whichever way the last program left the modem.
    await modem.command(b"ATE0")
    with suppress(ModemError):  # Some modems refuse even this while the SIM is locked.
        await modem.command(b"AT+CMEE=1")  # Errors with a number.


def open_modem(
    connect: Connect, *, watchdog: float = 2, **options: Unpack[DeviceOptions]
) -> AbstractAsyncContextManager[Modem]:
    """`watchdog` and `options` go to `open_device`.

    If the SIM wants its PIN, send `AT+CPIN="1234"` yourself, and again after each `BOOT_BANNER`.
    That is no part of `set_up`, which is retried, since three wrong PINs block the SIM.
    """
    return open_device(
        connect,
        LINES,
        watchdog=watchdog,
        resync=AwaitReply(lost_after=5),
        is_event=is_unsolicited,
        is_reset=lambda line: line == BOOT_BANNER,
        driver=Modem,
        on_connect=set_up,
        **options,
    )


async def main() -> None:
    from simulators.at_modem import FactoryModem

    async with open_modem(FactoryModem().wire.connect) as modem:
        print("signal:", await modem.command(b"AT+CSQ"))
        print("registration:", await modem.command(b"AT+CREG?"))
        print("sent message", await modem.send_sms("+15555550100", "The bath is warm"))
        print("the answer:", await modem.read_sms(3))
        try:
            await modem.command(b"ATD5550101", watchdog=60)
        except ModemError as error:
            print("dialled:", error)
    print("unsolicited:", [line async for line in modem.device.events])


if __name__ == "__main__":
    trio.run(main)
