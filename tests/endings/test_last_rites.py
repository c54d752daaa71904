"""The parts that otherwise run only in a dying process, tried one by one in this one."""

import multiprocessing.util
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import trio

from tests.devices.wires import LINES, echoing, fake_device
from tests.endings.bench import PATIENT, posix_only, until
from trio_commands import Halted, ProcessorThread
from trio_commands._common import last_rites, signals
from trio_commands._common.signals import guard
from trio_commands._threads.at_exit import call_at_exit
from trio_commands.testing import FakeDevice


@pytest.fixture
def terminate(monkeypatch):
    """Runs the handler of SIGTERM. All of the ending follows, but for the death."""
    has_died = threading.Event()
    monkeypatch.setattr(guard, "_die", has_died.set)
    monkeypatch.setattr(signals, "TIME_TO_UNWIND", 0)
    for name in ("hide_expected_tracebacks", "silence_dead_outputs", "flush_files"):
        monkeypatch.setattr(signals, name, lambda: None)
    yield lambda: guard._handle(signal.SIGTERM, None)
    try:
        assert has_died.wait(PATIENT)
    finally:
        guard.signal, guard._has_handled = None, False
        guard.update_handlers()


def heater(wire):
    return fake_device(wire, gap=0, watchdog=PATIENT, on_close=lambda d: d.request(b"off"))


@pytest.mark.real_time
async def test_in_trio_the_block_raises_the_exit_and_no_other_block_begins(terminate):
    with pytest.raises(SystemExit, match="143"):
        async with heater(wire := FakeDevice(echoing, LINES)) as device:
            terminate()
            with pytest.raises(Halted):
                await device.request(b"on", urgent=True)
            await trio.sleep_forever()
    with pytest.raises(Halted):
        async with heater(wire):
            pass
    assert wire.received == [b"off"]


def test_outside_trio_the_first_signal_alone_raises_the_exit(terminate):
    with ProcessorThread() as thread:
        thread.enter(heater(wire := FakeDevice(echoing, LINES)))
        with pytest.raises(SystemExit, match="143"):
            terminate()
        terminate()
        until(lambda: wire.received)
    with pytest.raises(Halted):
        thread.call(int)
    assert wire.received == [b"off"]


@pytest.mark.parametrize(
    ("error", "is_shown"),
    [
        (SystemExit(143), False),
        (BaseExceptionGroup("", [SystemExit(143), Halted("stopped")]), False),
        (BaseExceptionGroup("", [SystemExit(143), OSError("the disk is full")]), True),
    ],
)
def test_only_the_tracebacks_that_tell_of_something_else_are_shown(monkeypatch, error, is_shown):
    shown = []
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: shown.append(error))
    monkeypatch.setattr(threading, "excepthook", lambda uncaught: shown.append(uncaught.exc_value))
    last_rites.hide_expected_tracebacks()
    sys.excepthook(type(error), error, None)
    threading.excepthook(SimpleNamespace(exc_value=error))
    assert shown == [error, error] * is_shown


@posix_only
def test_files_on_disk_are_flushed_but_no_pipe_is(monkeypatch, tmp_path):
    monkeypatch.setattr(last_rites, "TIME_TO_FLUSH", PATIENT)
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    paths = [tmp_path / name for name in ("text", "bytes", "both")]
    with open(reading, "rb") as output, open(writing, "wb") as pipe:
        with paths[0].open("w") as text, paths[1].open("wb") as data, paths[2].open("w+b") as both:
            text.write("row")
            for file in (data, both, pipe):
                file.write(b"row")
            last_rites.flush_files()
            assert ([path.read_text() for path in paths], output.read()) == (["row"] * 3, None)


@posix_only
def test_an_output_whose_reader_has_gone_leads_nowhere():
    assert not last_rites.silence_dead_outputs()
    reading, writing = os.pipe()
    stdout = os.dup(1)
    os.dup2(writing, 1)
    try:
        os.close(reading)
        assert last_rites.silence_dead_outputs()
        assert os.write(1, b"lost") == 4
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        os.close(writing)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="a child runs `atexit` there")
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_child_of_multiprocessing_calls_the_function_after_its_threads(monkeypatch, is_forgotten):
    def slowly():
        time.sleep(0.02)
        order.append("thread")

    order, worker = [], threading.Thread(target=slowly)
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    finalizers = multiprocessing.util._finalizer_registry
    others = set(finalizers)
    monkeypatch.setattr(threading, "enumerate", lambda: [worker, threading.current_thread()])
    forget = call_at_exit(lambda: order.append("exit"))
    if is_forgotten:
        forget()
    worker.start()
    for key in set(finalizers) - others:
        finalizers[key]()
    worker.join()
    until(lambda: is_forgotten or "exit" in order)
    forget()
    assert order == ["thread", "exit"][: 2 - is_forgotten]
