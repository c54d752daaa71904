"""`on_close` gets past a write that was cut, a device that has sent XOFF, and dead Modbus units."""

import os
import select
import signal
import time
from contextlib import suppress
from functools import partial

import pytest
import trio
from trio.testing import memory_stream_pair

from tests.devices.wires import LINES, PATIENT, needs_pty
from tests.endings.bench import long, posix_only
from tests.modbus.units import MODES, Units
from trio_commands import CommandError, CommandTimeoutError, Halted
from trio_commands.devices import TCP, Serial, open_device
from trio_commands.scpi import open_instrument

BROKEN = CommandError, trio.BrokenResourceError
UNSAFE = "may not be safe"


# A write that was cut


class Supply:
    """An instrument on a real socket. A block makes it stop reading, or reset the connection."""

    def __init__(self, resets):
        self.connections, self._resets = [], resets

    async def serve(self, stream):
        self.connections.append(heard := [])
        async for data in stream:
            for line in data.splitlines():
                if line.startswith(b"DATA"):
                    return await (trio.sleep(0.05) if self._resets else trio.sleep_forever())
                if line == b"*IDN?":
                    await stream.send_all(b"ACME,Supply,1,1\n")
                else:
                    heard.append(line)


@pytest.mark.real_time
@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("resets", [pytest.param(False, marks=long), True])
async def test_an_instrument_reconnects_and_counts_a_restart(nursery, caplog, resets, goes_on):
    supply = Supply(resets)
    [listener] = await nursery.start(partial(trio.serve_tcp, supply.serve, 0, host="127.0.0.1"))
    address = TCP(*listener.socket.getsockname())
    async with open_instrument(address, watchdog=2, gap=0.001, on_close="OUTP OFF") as smu:
        await smu.write("OUTP ON")
        with pytest.raises(BROKEN):
            await smu.write_block("DATA ", bytes(16_000_000))
        if goes_on:
            with pytest.raises(Halted):
                await smu.write("VOLT 1")
            smu.device.processor.clear_halt()
            await smu.write("VOLT 2")
    assert supply.connections == [[b"OUTP ON"], [*[b"VOLT 2"] * goes_on, b"OUTP OFF"]]
    assert UNSAFE not in caplog.text


class SlowLine:
    """Each byte takes 0.15 s, so a watchdog of 1 s cuts a write after six. It answers `*IDN?`."""

    def __init__(self):
        self.connections, self.is_deaf = [], False

    async def connect(self):
        async def send_all(data):
            for byte in data:
                await trio.sleep(0.15)
                written.append(byte)
            if data == b"*IDN?\n" and not self.is_deaf:
                await peer.send_all(b"ACME,Supply,1,1\n")

        stream, peer = memory_stream_pair()
        self.connections.append(written := bytearray())
        stream.send_stream.send_all = send_all
        return stream


def says_off(device):
    return device.send(b"OFF")


async def test_a_plain_device_reconnects_only_for_on_close_and_warns(caplog):
    async with open_device((line := SlowLine()).connect, LINES, watchdog=1, on_close=says_off) as d:
        with pytest.raises(CommandTimeoutError):
            await d.send(b"SET_SP 25")
        with pytest.raises(CommandError, match="cut short"):
            await d.send(b"ON")
        assert line.connections == [b"SET_SP"]
    assert line.connections == [b"SET_SP", b"OFF\n"]
    assert [UNSAFE in text for text in caplog.messages].count(True) == 1


async def test_an_instrument_warns_if_no_probe_has_been_answered_since_the_cut(caplog):
    async with open_instrument((line := SlowLine()).connect, watchdog=1, on_close="OFF") as smu:
        line.is_deaf = True
        with pytest.raises(CommandTimeoutError):
            await smu.write("SET_SP 25")
    assert line.connections[-1].endswith(b"OFF\n")
    assert [UNSAFE in text for text in caplog.messages].count(True) == 1


@long
@needs_pty
@pytest.mark.real_time
@pytest.mark.parametrize("is_instrument", [False, True])
async def test_on_a_serial_port_nothing_follows_a_cut_and_on_close_fails(
    nursery, pty, caplog, is_instrument
):
    """Opening the port again would not clear the half that the device holds."""

    async def answer_probes():
        with answering:
            while True:
                await trio.lowlevel.wait_readable(pty.master)
                os.write(pty.master, b"ACME,Supply,1,1\n" * read(pty).count(b"\n"))

    answering = trio.CancelScope()
    nursery.start_soon(answer_probes)
    port, options = Serial(pty.path, baudrate=4_000_000), {"watchdog": 0.5, "recover_timeout": 1}
    if is_instrument:
        opening = open_instrument(port, on_close="OFF", **options)
    else:
        opening = open_device(port, LINES, on_close=says_off, **options)
    with pytest.raises(BROKEN, match="cut short") as caught:
        async with opening as opened:
            answering.cancel()
            with suppress(*BROKEN):
                await (opened.write("A" * 99_000) if is_instrument else opened.send(b"A" * 99_000))
            heard = read(pty)
    assert UNSAFE in caught.value.__notes__[-1]
    assert set(heard + read(pty)) == set(b"A")


# XOFF

XOFF, XON = b"\x13", b"\x11"


class Pty:
    def __init__(self):
        import tty

        self.master, self.slave = os.openpty()
        tty.setraw(self.slave)
        self.path = os.ttyname(self.slave)


@pytest.fixture
def pty():
    yield (pty := Pty())
    os.close(pty.master)
    os.close(pty.slave)


def read(pty, ending=None):
    """What the device has been sent. With an `ending`, wait until that has come."""
    heard = b""
    while select.select([pty.master], [], [], PATIENT * bool(ending))[0]:
        heard += os.read(pty.master, 65536)
        if ending and heard.endswith(ending):
            break
    return heard


ON_A_PORT = """
    from trio_commands.devices import Serial
    async def main():
        port = Serial(PATH, baudrate=9600, xonxoff=True)
        options = {"watchdog": 0.1, "is_event": bool, "on_close": lambda d: d.send(b"OFF")}
        async with open_device(port, Delimited(b"\\n"), **options, **OPTIONS) as device:
            await device.send(b"ON", watchdog=60)
            print(await device.events.receive(), flush=True)
            await trio.sleep_forever()
    trio.run(main)
"""
# A pty refuses a write after XOFF. A real port takes it, and keeps it in a queue, as this does.
HAS_A_QUEUE = """
    from trio_commands.devices._io.serial_ports import NativePort
    NativePort.num_unwritten_bytes = lambda _: 0 if os.path.exists(RELEASED) else 4
"""


def signal_after_xoff(bench, pty, *parts, xoff=XOFF, **options):
    bench.start(f"PATH, OPTIONS = {pty.path!r}, {options}", *parts, ON_A_PORT)
    assert read(pty, b"ON\n") == b"ON\n"
    os.write(pty.master, xoff + b"busy\n")
    bench.child.stdout.readline()
    bench.child.terminate()


@posix_only
@pytest.mark.parametrize("seconds", [0.3, pytest.param(3, marks=long)])
def test_after_a_signal_a_write_waits_for_xon(bench, pty, seconds):
    signal_after_xoff(bench, pty)
    time.sleep(seconds)
    assert (bench.child.poll(), read(pty)) == (None, b"")
    os.write(pty.master, XON)
    assert (bench.status(), set(read(pty).split())) == (-signal.SIGTERM, {b"OFF"})
    assert UNSAFE not in bench.errors


@long
@posix_only
def test_after_a_signal_the_process_lives_until_the_ports_queue_is_empty(bench, pty, tmp_path):
    signal_after_xoff(bench, pty, f"RELEASED = {str(tmp_path / 'xon')!r}", HAS_A_QUEUE, xoff=b"")
    time.sleep(7)  # Longer than a program has to unwind.
    assert bench.child.poll() is None
    (tmp_path / "xon").touch()
    assert (bench.status(), read(pty), bench.errors) == (-signal.SIGTERM, b"OFF\n", "")


@long
@posix_only
@pytest.mark.parametrize("has_a_queue", [False, True])
def test_if_xon_never_comes_the_user_is_told(bench, pty, tmp_path, has_a_queue):
    queue = [f"RELEASED = {str(tmp_path / 'xon')!r}", HAS_A_QUEUE] * has_a_queue
    signal_after_xoff(bench, pty, *queue, xoff=b"" if has_a_queue else XOFF, close_within=0.5)
    assert bench.status() == -signal.SIGTERM and UNSAFE in bench.errors


# A long list


@pytest.mark.parametrize("mode", [MODES[0], *(pytest.param(m, marks=long) for m in MODES[1:])])
@pytest.mark.parametrize("alive", [range(36, 51), range(1, 16), range(8, 51, 3)])
async def test_of_50_units_with_35_dead_every_live_one_is_stopped(caplog, mode, alive):
    def stop(number, bus):
        return bus.unit(number).write_coil(0, False)

    units, stops = Units(mode, alive), [partial(stop, number) for number in range(1, 51)]
    with pytest.raises(ExceptionGroup) as caught:
        async with units.open(on_close=stops):
            pass
    assert units.coils == {number: {0: False} for number in alive}
    assert len(caught.value.exceptions) == 35
