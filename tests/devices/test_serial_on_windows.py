"""serialx's own code for Windows, run over a model of the calls that it makes."""

import errno
import importlib.util
import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import serialx
import trio

from trio_commands.devices import Serial
from trio_commands.devices._io import serial_ports, serial_streams

pytestmark = pytest.mark.real_time
WAIT = 60  # Seconds after which a test has failed.


class Windows:
    """One port. A read or a write obeys the timeouts that the handle has as it starts."""

    def __init__(self, backend):
        self.backend = backend
        self.is_open = False
        self.timeouts = None
        self.input = b""
        self.started = {}  # The timeouts that the last read and the last write have had.
        self.before_write = lambda: None
        self.state = {}
        self.lines = {"dtr": [], "rts": []}  # Each level that they have had.
        self.purges = 0

    def CreateFile(self, *_):
        if self.is_open:
            raise PermissionError(errno.EACCES, "Access is denied")
        self.is_open = True
        return SimpleNamespace(Detach=lambda: "port")

    def CloseHandle(self, handle):
        self.is_open &= handle != "port"

    def SetCommTimeouts(self, _, timeouts):
        self.timeouts = timeouts

    def ReadFile(self, _, buffer, overlapped):
        assert len(buffer) <= len(self.input), "some drivers would wait, whatever the timeouts"
        self.started["read"] = self.timeouts
        data, self.input = self.input[: len(buffer)], self.input[len(buffer) :]
        buffer[: len(data)], overlapped.count = data, len(data)

    def WriteFile(self, _, data, overlapped):
        self.before_write()
        self.started["write"] = self.timeouts
        overlapped.count = len(data)
        return 0, len(data)

    def GetOverlappedResult(self, _, overlapped, wait):
        return overlapped.count

    def ClearCommError(self, _):
        return 0, SimpleNamespace(cbInQue=len(self.input), cbOutQue=0)

    def PurgeComm(self, *_):
        self.purges += 1

    def GetCommState(self, _):
        return SimpleNamespace(**self.state)

    def SetCommState(self, _, state):
        self.state = vars(state)
        self._set("dtr", state.fDtrControl is self.backend.DTR_CONTROL_ENABLE)
        self._set("rts", state.fRtsControl is self.backend.RTS_CONTROL_ENABLE)

    def EscapeCommFunction(self, _, function):
        codes = {3: ("rts", True), 4: ("rts", False), 5: ("dtr", True), 6: ("dtr", False)}
        self._set(*codes[function])

    def _set(self, line, level):
        if self.lines[line][-1:] != [level]:
            self.lines[line].append(level)


@pytest.fixture
def windows(monkeypatch):
    spec = importlib.util.find_spec("serialx.platforms.serial_win32")
    backend = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as importing:
        for name in ("win32con", "win32file", "winerror", "serialx.platforms._win32api"):
            importing.setitem(sys.modules, name, MagicMock())
        importing.setattr(serialx.common, "register_uri_handler", MagicMock())
        spec.loader.exec_module(backend)
    windows = Windows(backend)
    calls = {name: getattr(windows, name) for name in vars(Windows) if name[0].isupper()}
    vars(backend).update(calls, OVERLAPPED=SimpleNamespace)
    port = type("NativePort", (serial_ports.WindowsPort, backend.Win32Serial), {})
    monkeypatch.setattr(serial_ports, "NativePort", port)
    monkeypatch.setattr(serial_streams, "FdStream", None)
    return windows


async def test_a_read_never_waits_and_leaves_a_write_its_timeout(windows):
    def hold():
        is_held.set()
        may_start.wait(WAIT)

    is_held, may_start = threading.Event(), threading.Event()
    windows.before_write = hold
    async with await Serial("COM3", baudrate=9600)() as stream, trio.open_nursery() as nursery:
        nursery.start_soon(stream.send_all, b"a")
        await trio.to_thread.run_sync(is_held.wait, WAIT)
        windows.input = b"bcd"
        assert [await stream.receive_some(2), await stream.receive_some()] == [b"bc", b"d"]
        may_start.set()
    at_once_and_five_seconds = (windows.backend.MAXDWORD, 0, 0, 0, 5000)
    assert windows.started == dict.fromkeys(["read", "write"], at_once_and_five_seconds)


async def test_a_new_baud_rate_keeps_the_input_and_the_lines(windows):
    port = Serial("COM3", baudrate=9600)
    async with await port():
        purges = windows.purges
        await port.configure(dtr=False)
        await port.configure(baudrate=115_200)
        assert (windows.state["BaudRate"], windows.purges) == (115_200, purges)
        assert windows.lines == {"dtr": [True, False], "rts": [True]}


async def test_a_port_that_this_program_has_is_known_by_any_spelling(windows):
    async with await Serial("com3", baudrate=9600)():
        with pytest.raises(OSError, match="already open in this program"):
            await Serial(r"\\.\COM3", baudrate=9600)()
