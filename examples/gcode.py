"""Stream G-code to Grbl 1.1, at `Serial(path, baudrate=115200)`, with live status.

    python examples/gcode.py

Checked against Grbl's own interface.md, protocol.c and system.c, and run against grbl-sim. A stop
in software needs a working cable and a living process, so it is no substitute for a switch that
cuts the power.
"""

import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import groupby
from typing import Unpack

import trio

from trio_commands.devices import (
    Connect,
    ConnectionLost,
    Delimited,
    Device,
    DeviceOptions,
    Exchange,
    open_device,
)

LINES = Delimited(b"\r\n", send=b"\n", skip_empty=True)  # Grbl would answer "\r\n" twice.
WINDOW = 127  # The bytes that Grbl can hold before it has parsed them.
LONGEST_LINE = 79  # Without comments and spaces.
STATUS, SOFT_RESET = b"?", b"\x18"  # Real-time commands: they pass the buffer, and get no "ok".
WAIT_FOR_MOTION = b"G4P0"  # Other lines are acknowledged when they are planned, not done.
LOCKED_OUT = b"error:9"  # The answer to any G-code during a jog or an alarm.
BOOT_TIME = 3

IGNORED = re.compile(r"\([^)]*\)?|;.*|[\x00-\x20/]")  # What Grbl itself would drop from a line.
WORDS = re.compile(r"(\$J=)?([A-Z][-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+))+")
SYSTEM_COMMAND = re.compile(r"\$(?!J).*")
REAL_TIME = re.compile(r"[?!~]|[^\x00-\x7f]")
WRITES_EEPROM = re.compile(rb"\$(?!J)|G0*(10|28\.1|30\.1)")


class GrblError(Exception):
    """Grbl refused a line, or raised an alarm."""


def is_acknowledgement(line: bytes) -> bool:
    return line == b"ok" or line.startswith(b"error:")


def is_banner(line: bytes) -> bool:
    return line.startswith(b"Grbl ")


def is_alarm(line: bytes) -> bool:
    return line.startswith(b"ALARM:")


def stripped(text: str) -> bytes:
    """The line without its comments, since Grbl would act on a "!" or a "?" even inside one."""
    line = IGNORED.sub("", text)
    if line in ("", "%"):  # Many files begin and end with a "%", which Grbl would refuse.
        return b""
    if REAL_TIME.search(line):
        raise ValueError(f"{text!r} holds a real-time command: keep ?, !, ~ and non-ASCII out")
    if len(line) > LONGEST_LINE:
        raise ValueError(f"{text!r} is too long: Grbl takes {LONGEST_LINE} characters of code")
    if not (WORDS.fullmatch(line := line.upper()) or SYSTEM_COMMAND.fullmatch(line)):
        raise ValueError(f"{text!r} is not G-code: Grbl takes only letters, each with a number")
    return line.encode()


def kind_of(line: bytes) -> str:
    return "jog" if line.startswith(b"$J=") else "system" if line.startswith(b"$") else "G-code"


def room_for(line: bytes) -> int:
    """Grbl drops what arrives while it writes to its EEPROM, so such a line travels alone."""
    return WINDOW if WRITES_EEPROM.search(line) else len(line) + 1


async def stream(x: Exchange, unsent: deque[bytes]) -> None:
    """Keep Grbl's buffer full, until every line has had its "ok"."""
    window: deque[bytes] = deque()
    while unsent or window:
        while unsent and sum(map(room_for, [*window, unsent[0]])) <= WINDOW:
            await x.send(unsent[0], is_last=is_acknowledgement)
            window.append(unsent.popleft())
        reply, line = await x.receive(), window.popleft()
        if reply != b"ok":
            raise GrblError(f"{reply.decode()} at {line.decode()}")
        x.command.reset_watchdog()


async def wait_for_jog(x: Exchange) -> None:
    """No line waits for a jog, so ask until Grbl takes G-code again."""
    reply = LOCKED_OUT
    while reply == LOCKED_OUT:
        with trio.move_on_after(0.1):
            reply = await x.receive()  # Only an alarm can come.
            break
        x.done()  # Or that `receive` would still expect a frame, and take the next "ok" for it.
        await x.send(WAIT_FOR_MOTION, is_last=is_acknowledgement)
        reply = await x.receive()
    if reply != b"ok":
        raise GrblError(f"{reply.decode()} during a jog")
    x.command.reset_watchdog()


class Grbl:
    def __init__(self, device: Device) -> None:
        self.device = device

    async def run(self, program: Iterable[str], *, longest_wait: float = 60) -> None:
        """Returns once the machine is at rest. Any other ending is an emergency stop.

        A line that is too long or malformed is a `ValueError`, before anything is sent.
        `longest_wait` is for one "ok", and the last of those waits for all the planned moves.
        """
        texts = re.split(r"[\r\n]", program if isinstance(program, str) else "\n".join(program))
        lines = [line for line in map(stripped, texts) if line]
        try:
            await self._run(lines, longest_wait)
        except BaseException:
            await self.emergency_stop("a program failed")  # Or Grbl would run what it holds.
            raise

    async def _run(self, lines: list[bytes], longest_wait: float) -> None:
        """While Grbl moves it refuses other kinds of line, so each kind must come to rest first."""
        async with self.device.exchange(claim=is_alarm, watchdog=longest_wait, name="G-code") as x:
            for kind, group in groupby(lines, kind_of):
                unsent = deque(group)
                if kind == "G-code":
                    unsent.append(WAIT_FOR_MOTION)
                await stream(x, unsent)
                if kind == "jog":
                    await wait_for_jog(x)

    async def emergency_stop(self, reason: str = "emergency stop") -> None:
        """Stop at once, which may lose the position, and refuse all programs until `unlock`.

        If the board is offline this raises `ConnectionLost`, and it may still be moving.
        """
        self.device.processor.halt(reason)
        self.device.processor.cancel_all()  # An `unlock` that is under way must not undo this.
        with trio.CancelScope(shield=True):
            await soft_reset(self)

    async def unlock(self) -> None:
        """Your word that it is safe to move again. If this raises, the halt stays."""
        # Urgent so as to pass the halt, but it first waits for a reset to be over.
        if (reply := await self.device.request(b"$X", urgent=True, start_within=5)) != b"ok":
            raise GrblError(f"{reply.decode()} at $X")
        self.device.processor.clear_halt()

    async def watch(self, report: Callable[[str], object]) -> None:
        """Run this in a task, to hear the status five times a second, and all other messages."""
        while True:
            with suppress(ConnectionLost):  # `run` reports a lost connection.
                await self.device.send_now(STATUS, raw=True)
            with trio.move_on_after(0.2):
                async for message in self.device.events:
                    report(message.decode("latin-1"))


async def soft_reset(grbl: Grbl) -> None:
    await grbl.device.send_now(SOFT_RESET, raw=True)


@asynccontextmanager
async def open_grbl(
    connect: Connect, *, watchdog: float = 1, **options: Unpack[DeviceOptions]
) -> AsyncIterator[Grbl]:
    """`watchdog` and `options` go to `open_device`. At the end a reset stops axes and spindle."""
    # The default `resync` fits: no time limit is safe for an "ok", but a banner cancels all debts.
    async with open_device(
        connect,
        LINES,
        watchdog=watchdog,
        is_event=lambda line: not is_acknowledgement(line),
        is_reset=is_banner,
        driver=Grbl,
        on_close=soft_reset,
        **options,
    ) as grbl:
        with trio.move_on_after(BOOT_TIME):  # Opening the port restarts most boards, but not all.
            while not is_banner(await grbl.device.events.receive()):
                pass
        yield grbl


async def main() -> None:
    from simulators.grbl import grbl_board

    async with grbl_board() as board, open_grbl(board.connect) as grbl:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(grbl.watch, print)
            await grbl.run(f"G1 X{x} F1200 (onward!)" for x in range(1, 41))
            nursery.cancel_scope.cancel()
        print("arrived at", board.position)


if __name__ == "__main__":
    trio.run(main)
