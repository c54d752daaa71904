"""Serial ports, on a pty."""

import errno
import os
import struct
import sys
import threading
from contextlib import closing

import pytest
import serialx
import trio
from trio.testing import wait_all_tasks_blocked

from tests.devices.test_transports import answer_lines
from tests.devices.wires import LINES, PATIENT, Pty, assert_in_step, needs_pty, until
from tests.helpers import ROOT, python
from trio_commands import CommandTimeoutError
from trio_commands.devices import AwaitReply, DeviceState, Serial, open_device
from trio_commands.devices._io import serial_ports, serial_streams

fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
pytestmark = [pytest.mark.real_time, pytest.mark.usefixtures("caplog")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ptys and ioctls")


@pytest.fixture(params=[pytest.param(way, marks=needs_pty) for way in ("descriptor", "threads")])
async def line(request, monkeypatch, nursery):
    monkeypatch.setattr(serial_streams, "HAS_DESCRIPTORS", request.param == "descriptor")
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


@pytest.fixture
def unsent(monkeypatch):
    """Output that flow control holds back. On a pty, all of it leaves at once."""
    unsent = bytearray(b"held")
    monkeypatch.setattr(serial_ports.NativePort, "num_unwritten_bytes", lambda _: len(unsent))
    return unsent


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
    async with trio.open_nursery() as nursery, await port() as stream:
        nursery.start_soon(assert_is_refused)  # It is waiting when the port closes.
        await wait_all_tasks_blocked()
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
