"""Serial ports, on a pty."""

import errno
import os
import select
import struct
import sys
import threading
import time
from contextlib import asynccontextmanager, closing

import pytest
import serialx
import trio
from trio.testing import assert_no_checkpoints, wait_all_tasks_blocked

from tests.devices.test_transports import answer_lines
from tests.devices.wires import LINES, PATIENT, Pty, assert_in_step, needs_pty, until
from tests.helpers import ROOT, python
from trio_commands import CommandTimeoutError
from trio_commands.devices import AwaitReply, DeviceState, Serial, Silence, open_device
from trio_commands.devices._io import serial_ports, serial_streams
from trio_commands.devices._io.transports import open_transport

fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
pytestmark = pytest.mark.real_time
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ptys and ioctls")


@pytest.fixture(params=[pytest.param(way, marks=needs_pty) for way in ("descriptor", "threads")])
async def line(request, monkeypatch, nursery):
    if request.param == "threads":
        monkeypatch.setattr(serial_streams, "FdStream", None)
    with closing(Pty()) as line:
        line.received = []
        nursery.start_soon(answer_lines, line.stream, line.received)
        yield line


def open_port(line, baudrate=1_000_000, **options):
    port = Serial(line.path, baudrate=baudrate)
    return open_device(port, LINES, **{"watchdog": PATIENT, **options})


async def test_a_serial_port_can_be_opened_again_and_leaves_no_descriptor_open(line):
    before = len(os.listdir("/dev/fd"))
    for _ in range(2):
        async with open_port(line, on_close=lambda device: device.send(b"!OFF")) as device:
            await assert_in_step(device)
            assert await device.request(b"x" * 20_000) == b"re:" + b"x" * 20_000
            device.reconnect()
            await assert_in_step(device)
    await until(lambda: line.received.count(b"!OFF") == 2)
    assert (device.processor.name, len(os.listdir("/dev/fd"))) == (line.path, before)


async def test_a_port_that_is_unplugged_is_offline(line):
    async with open_port(line) as device:
        line.close()
        await device.wait_for(DeviceState.CONNECTING)
        with pytest.raises(trio.BrokenResourceError, match="offline"):
            await device.send_now(b"a")


async def test_a_missing_port_is_called_that(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such serial port"):
        await Serial(tmp_path / "ttyUSB0", baudrate=9600)()


async def test_a_file_that_is_no_port_is_called_that(tmp_path):
    (path := tmp_path / "notes").touch()
    with pytest.raises(OSError, match=r"Is .*notes a serial port"):
        await Serial(path, baudrate=9600)()


@pytest.mark.parametrize(
    ("settings", "bits"),
    [({}, 10), ({"parity": "E"}, 11), ({"byte_size": 7, "parity": "O", "stopbits": 2}, 11)],
)
def test_the_time_of_a_byte_is_known_before_the_port_is_opened(settings, bits):
    assert Serial("port", baudrate=9600, **settings).seconds_per_byte == bits / 9600


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "serialx", None)
    monkeypatch.delitem(sys.modules, serial_ports.__name__)
    with pytest.raises(ImportError, match="`serial` extra"):
        Serial("port", baudrate=9600)


@pytest.mark.parametrize("name", serial_ports.PRIVATE_NAMES)
def test_a_serialx_that_lacks_a_private_name_is_called_that(monkeypatch, name):
    def hide(port, wanted):
        if wanted == name:
            raise AttributeError(name)
        return object.__getattribute__(port, wanted)

    monkeypatch.setattr(serialx.Serial, "__getattribute__", hide)
    monkeypatch.delitem(sys.modules, serial_ports.__name__)
    with pytest.raises(ImportError, match=f"serialx, which lacks {name}: upgrade"):
        Serial("port", baudrate=9600)


async def test_opening_and_closing_happen_off_the_loop(line, monkeypatch):
    def spy_on(name):
        def spy(port):
            if name == "open" or port.is_open:
                threads.append(threading.current_thread())
            real(port)

        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, spy)

    kind, threads = type(serialx.Serial(line.path)), []
    spy_on("open")
    spy_on("close")
    async with open_port(line):
        pass
    assert len(threads) == 2 and threading.current_thread() not in threads


async def test_a_write_counts_as_made_when_its_last_byte_has_had_time_to_leave(line):
    payload = b"!" * 23  # With its delimiter, a fifth of a second at 1200 baud.
    async with open_port(line, 1200, resync=AwaitReply(lost_after=0.1)) as device:
        start = trio.current_time()
        await device.send(payload, delay_before_next=0.1)
        assert trio.current_time() - start >= 0.2
        await device.processor.run(trio.lowlevel.checkpoint)
        assert trio.current_time() - start >= 0.3
        start = trio.current_time()
        with pytest.raises(CommandTimeoutError):
            await device.request(payload, watchdog=0.05)
        await device.wait_for(DeviceState.READY)
        assert trio.current_time() - start >= 0.3 or line.received == [payload]


@pytest.mark.parametrize("url", ["rfc2217://127.0.0.1:7", "socket://127.0.0.1:7?key=secret"])
def test_a_url_is_sent_to_tcp(url):
    with pytest.raises(ValueError, match=r"use TCP\(host, port\)") as caught:
        Serial(url, baudrate=9600)
    assert "secret" not in str(caught.value)


# Input that comes while the loop is blocked


def block_while_it_arrives(line, data):
    """For 0.15 s. The data comes late in that time, when a thread's short read would have ended."""
    time.sleep(0.07)
    os.write(line.stream.fileno(), data)
    time.sleep(0.08)


async def test_a_late_reply_that_comes_while_the_loop_is_blocked_answers_nothing(line):
    async with open_port(line, resync=AwaitReply(lost_after=0.12)) as device:
        for _ in range(3):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(device.request, b"!late")
                await until(lambda: b"!late" in line.received)
                nursery.cancel_scope.cancel()
            line.received.clear()
            block_while_it_arrives(line, b"re:late\n")
            await assert_in_step(device, 2)


async def test_a_blocked_loop_is_no_silence(line):
    async def answer_in_two_parts():
        await until(lambda: line.received)
        os.write(line.stream.fileno(), b"1234")
        while select.select([line.slave], [], [], 0)[0]:  # Until the program has read them.
            await trio.lowlevel.checkpoint()
        await wait_all_tasks_blocked(0.002)
        block_while_it_arrives(line, b"5.678")

    port = Serial(line.path, baudrate=1_000_000)
    async with open_device(port, Silence(0.14), watchdog=PATIENT) as device:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer_in_two_parts)
            assert await device.request(b"!\n") == b"12345.678"


async def test_closing_ends_a_read(line):
    async def read():
        with pytest.raises(trio.ClosedResourceError):
            await stream.receive_some()

    async with trio.open_nursery() as nursery, await Serial(line.path, baudrate=9600)() as stream:
        nursery.start_soon(read)
        await wait_all_tasks_blocked()


# Flow control

XON, XOFF = b"\x11", b"\x13"


@pytest.fixture
def unsent(monkeypatch):
    """The port's output queue, which flow control holds back. A pty has no such queue."""
    unsent = bytearray(b"held")
    monkeypatch.setattr(serial_ports.NativePort, "num_unwritten_bytes", lambda _: len(unsent))
    monkeypatch.setattr(serial_ports.NativePort, "reset_write_buffer", lambda _: unsent.clear())
    return unsent


@asynccontextmanager
async def transport_on(line, baudrate=9600, **settings):
    transport = await open_transport(Serial(line.path, baudrate=baudrate, **settings), "oven")
    try:
        yield transport
    finally:
        await transport.close()


async def is_stuck(call):
    with trio.move_on_after(0.05) as scope:
        await call()
    return scope.cancelled_caught


@pytest.mark.parametrize("baudrate", [None, 74_880])
async def test_only_xon_ends_an_xoff(line, baudrate):
    *modes, characters = termios.tcgetattr(line.slave)
    characters[termios.VSTART] = characters[termios.VSTOP] = b"\0"  # As a C program may leave them.
    termios.tcsetattr(line.slave, termios.TCSANOW, [*modes, characters])
    port = Serial(line.path, baudrate=9600, xonxoff=True)
    async with await port() as stream, trio.open_nursery() as nursery:
        await port.configure(baudrate=baudrate)
        await line.stream.send_all(XOFF + b"!")
        assert await stream.receive_some() == b"!"
        nursery.start_soon(stream.send_all, b"!OFF\n")
        await trio.sleep(0.05)
        assert line.received == []
        await line.stream.send_all(XON)
        await until(lambda: line.received == [b"!OFF"])


async def test_drain_waits_until_the_output_queue_is_empty(line, unsent, monkeypatch):
    monkeypatch.setattr(serial_ports.NativePort, "flush", pytest.fail)
    async with transport_on(line) as transport:
        assert await is_stuck(transport.drain)
        unsent.clear()
        with assert_no_checkpoints():
            await transport.drain()


async def test_under_flow_control_drain_also_waits_for_the_adapters_chip(line, monkeypatch):
    is_empty = threading.Event()
    monkeypatch.setattr(serial_ports.NativePort, "flush", lambda _: is_empty.wait(PATIENT))
    async with transport_on(line, rtscts=True) as transport:
        assert await is_stuck(transport.drain)
        is_empty.set()
        await transport.drain()


async def test_a_port_that_has_gone_has_nothing_to_drain(line):
    with trio.fail_after(PATIENT):
        async with transport_on(line, xonxoff=True) as transport:
            line.close()
            await transport.drain()
        with assert_no_checkpoints():
            await transport.drain()


async def test_closing_discards_what_flow_control_holds(line, unsent):
    start = trio.current_time()
    async with transport_on(line, xonxoff=True):
        pass
    assert not unsent and trio.current_time() - start < serial_streams.LONGEST_DRAIN


@pytest.mark.parametrize(
    ("close", "baudrate"),
    [(trio.aclose_forcefully, 1), (lambda stream: stream.aclose(), 1_000_000)],
    ids=["forced, at a slow rate", "graceful, held for a while"],
)
async def test_closing_lets_output_leave(line, unsent, monkeypatch, nursery, close, baudrate):
    async def leave():
        await trio.sleep(0.05)
        left.extend(unsent)
        unsent.clear()

    left = bytearray()
    monkeypatch.setattr(serial_streams, "GRACE", 0)
    stream = await Serial(line.path, baudrate=baudrate)()
    nursery.start_soon(leave)
    await close(stream)
    assert left == b"held"


# Who may have the port


async def test_a_port_that_this_program_has_names_its_device(line, tmp_path):
    (alias := tmp_path / "by-id").symlink_to(line.path)
    async with open_port(line, name="oven") as device:
        for _ in range(2):
            for path in (line.path, alias):
                with pytest.raises(OSError, match="this program, as the device 'oven'") as caught:
                    async with open_device(Serial(path, baudrate=9600), LINES, watchdog=1):
                        pass
                assert caught.value.errno == errno.EBUSY
            device.reconnect()
            await assert_in_step(device)
    async with await Serial(line.path, baudrate=9600)():
        with pytest.raises(OSError, match="this program, as a stream"):
            await Serial(line.path, baudrate=9600)()


async def test_of_two_devices_that_open_at_once_the_loser_names_the_winner(line):
    async def compete(name):
        try:
            async with open_port(line, name=name):
                winners.append(name)
                await until(lambda: errors)
        except OSError as error:
            errors.append(error)

    winners, errors = [], []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(compete, "oven")
        nursery.start_soon(compete, "pump")
    assert f"the device {winners[0]!r}" in str(errors[0])


async def test_a_device_that_has_closed_is_not_blamed(line):
    async with open_port(line, name="oven"):
        pass
    with serialx.Serial(line.path), pytest.raises(OSError, match="Another program"):
        await Serial(line.path, baudrate=9600)()


@on_linux
def test_others_are_locked_out_until_the_port_closes_whatever_was_forked():
    result = python("-m", "tests.devices.port_locks", cwd=ROOT)
    assert result.stdout.splitlines() == [
        "open: EBUSY",
        "after a child has closed its copy: EBUSY",
        "reconnected while a child has a copy: EBUSY",
        "closed while a child has a copy: gets in",
        "exclusive=False: gets in",
    ], result.stderr


@on_linux
async def test_an_attempt_that_is_refused_leaves_the_port_locked(line):
    tiocgexcl = 0x80045440
    async with open_port(line):
        with pytest.raises(OSError, match="already open"):
            await Serial(line.path, baudrate=9600)()
        assert fcntl.ioctl(line.slave, tiocgexcl, bytes(4)) == struct.pack("i", 1)


# Changing an open port


def baudrate_of(line):
    tcgets2 = 0x802C542A  # Unlike `tcgetattr`, it gives any rate as a number.
    return struct.unpack("40xI", fcntl.ioctl(line.slave, tcgets2, bytes(44)))[0]


@on_linux
async def test_a_new_baud_rate_lasts_until_the_next_connection(line):
    port = Serial(line.path, baudrate=9600)
    async with open_device(port, LINES, watchdog=PATIENT) as device:
        for baudrate in (115_200, 74_880, 57_600):  # termios has no constant for the second.
            await port.configure(baudrate=baudrate)
            assert (baudrate_of(line), port.seconds_per_byte) == (baudrate, 10 / baudrate)
            await assert_in_step(device)
        device.reconnect()
        await assert_in_step(device)
        assert (baudrate_of(line), port.seconds_per_byte) == (9600, 10 / 9600)
        await port.configure(baudrate=115_200, dtr=False, rts=False)  # A pty has no such lines.
    assert port.seconds_per_byte == 10 / 9600


async def test_writes_are_timed_by_the_new_baud_rate(line):
    port = Serial(line.path, baudrate=1_000_000)
    async with open_device(port, LINES, watchdog=PATIENT) as device:
        await port.configure(baudrate=1200)
        start = trio.current_time()
        await device.send(b"!" * 23)
        assert trio.current_time() - start >= 0.2


async def test_a_change_keeps_unread_input(line):
    port = Serial(line.path, baudrate=9600)
    async with await port() as stream:
        await line.stream.send_all(b"!")
        await trio.lowlevel.wait_readable(line.slave)
        await port.configure(baudrate=115_200, dtr=False)
        with trio.fail_after(PATIENT):
            assert await stream.receive_some() == b"!"


async def test_a_change_leaves_the_other_lines_as_they_are(line, monkeypatch):
    def ioctl(fd, request, *arguments):
        if request not in (termios.TIOCMBIS, termios.TIOCMBIC):
            return real(fd, request, *arguments)
        [bits] = arguments[0]
        now = levels[-1] | bits if request == termios.TIOCMBIS else levels[-1] & ~bits
        if now != levels[-1]:
            levels.append(now)

    dtr, rts, real, levels = termios.TIOCM_DTR, termios.TIOCM_RTS, fcntl.ioctl, [0]
    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    port = Serial(line.path, baudrate=9600)
    async with await port():
        await port.configure(dtr=False)
        await port.configure(baudrate=115_200)
        await port.configure(rts=False)
        await port.configure(dtr=True)
    async with await port():
        assert levels == [0, dtr | rts, rts, 0, dtr, dtr | rts]


@on_linux
async def test_a_change_waits_for_what_was_written_to_leave(line, unsent, monkeypatch):
    drained_at = []
    monkeypatch.setattr(
        serial_ports.NativePort, "flush", lambda _: drained_at.append(baudrate_of(line))
    )
    port = Serial(line.path, baudrate=9600)
    async with await port():
        with trio.move_on_after(0.05):
            await port.configure(baudrate=115_200)
        assert (baudrate_of(line), port.seconds_per_byte, drained_at) == (9600, 10 / 9600, [])
        unsent.clear()
        await port.configure(baudrate=115_200)
        assert (baudrate_of(line), drained_at) == (115_200, [9600])


async def test_a_closed_port_cannot_be_changed(line, unsent):
    async def assert_is_refused():
        with pytest.raises(trio.ClosedResourceError, match=line.path):
            await port.configure(dtr=False)

    port = Serial(line.path, baudrate=9600)
    await assert_is_refused()
    async with trio.open_nursery() as nursery:
        stream = await port()
        nursery.start_soon(assert_is_refused)  # It is waiting when the port closes.
        await wait_all_tasks_blocked()
        await trio.aclose_forcefully(stream)
    await assert_is_refused()
    with pytest.raises(trio.ClosedResourceError):
        await stream.send_all(b"a")


async def test_a_baud_rate_that_the_port_refuses_changes_nothing(line, monkeypatch):
    def refuse(*_):
        raise termios.error(errno.EINVAL, "Invalid argument")

    port = Serial(line.path, baudrate=9600)
    async with await port():
        monkeypatch.setattr(termios, "tcsetattr", refuse)
        with pytest.raises(OSError, match="Invalid argument"):
            await port.configure(baudrate=115_200)
        assert port.seconds_per_byte == 10 / 9600


@pytest.fixture
def uart(monkeypatch):
    """A pty takes any rate. This one divides a clock of 115,200, or else falls back to 9600."""

    def ioctl(fd, request, *arguments):
        answer = real(fd, request, *arguments)
        if request != serial_ports.TCGETS2 or not isinstance(answer, bytes):
            return answer
        [wanted] = struct.unpack("40xI", answer)
        actual = 9600 if wanted > 115_200 else 115_200 // round(115_200 / wanted)
        return answer[:40] + struct.pack("I", actual)

    real = fcntl.ioctl
    monkeypatch.setattr(fcntl, "ioctl", ioctl)


@on_linux
@pytest.mark.parametrize(("wanted", "actual"), [(230_400, 9600), (55_800, 57_600)])
async def test_a_baud_rate_that_the_port_cannot_do_is_an_error(line, uart, wanted, actual):
    why = f"{line.path} cannot do {wanted} baud, and chose {actual}"
    with pytest.raises(OSError, match=why):
        await Serial(line.path, baudrate=wanted)()
    port = Serial(line.path, baudrate=19_200)
    async with open_device(port, LINES, watchdog=PATIENT) as device:
        with pytest.raises(OSError, match=why):
            await port.configure(baudrate=wanted)
        assert (baudrate_of(line), port.seconds_per_byte) == (19_200, 10 / 19_200)
        await assert_in_step(device)


@on_linux
async def test_a_baud_rate_that_is_less_than_three_percent_off_will_do(line, uart):
    async with open_port(line, 56_000) as device:
        await assert_in_step(device)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"baudrate": 0}, ValueError, "baudrate must be"),
        ({"dtr": "low"}, TypeError, "dtr must be"),
        ({"rts": False}, ValueError, "rtscts=True"),
    ],
)
async def test_a_bad_change_is_refused(change, error, text):
    with pytest.raises(error, match=text):
        await Serial("port", baudrate=9600, rtscts=True).configure(**change)
