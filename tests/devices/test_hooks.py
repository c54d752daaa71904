"""`driver=`, the forms that hooks take, the last check before a write, and common slips."""

import asyncio
from collections import UserString, deque
from functools import partial

import pytest
import trio

from trio_commands import CommandCancelled, ProcessorThread, open_poll, open_processor
from trio_commands.chains import CommandExecutor
from trio_commands.devices import Delimited, DeviceState, Reconnect, Serial, open_device
from trio_commands.modbus import open_modbus
from trio_commands.testing import Drop, FakeDevice

LINES = Delimited(b"\n")
FORMS = {
    "list of calls": lambda d: [d.send(b"a"), d.send(b"b")],
    "tuple of calls": lambda d: (d.send(b"a"), None, d.send(b"b")),
    "generator": lambda d: (d.send(line) for line in (b"a", b"b")),
    "map": lambda d: map(d.send, (b"a", b"b")),
    "async generator": lambda d: (await d.send(line) for line in (b"a", b"b")),
    "map in a list": lambda d: [d.send(b"a"), UserString("x"), map(d.send, [b"b"])],
    "list of hooks": [lambda d: d.send(b"a"), lambda d: d.send(b"b")],
    "deque of hooks": deque([lambda d: d.send(b"a"), lambda d: d.send(b"b")]),
}


def mute():
    return FakeDevice({b"?": b"!"}.get, LINES)


@pytest.mark.parametrize("role", ["on_connect", "on_close"])
@pytest.mark.parametrize("form", FORMS)
async def test_both_hooks_send_all_that_they_are_given(role, form):
    fake = mute()
    async with open_device(fake.connect, LINES, watchdog=1, **{role: FORMS[form]}):
        pass
    assert fake.received == [b"a", b"b"]


async def test_a_list_for_on_connect_stops_at_the_first_failure():
    fake, hooks = mute(), [lambda d: d.send(b"a"), lambda d: 1 / 0, lambda d: d.send(b"b")]
    with pytest.raises(ZeroDivisionError):
        async with open_device(fake.connect, LINES, watchdog=1, on_connect=hooks):
            pass
    assert fake.received == [b"a"]


async def never_runs(device):
    yield


@pytest.mark.parametrize("role", ["on_connect", "on_close"])
@pytest.mark.parametrize(
    ("hook", "cure"),
    [
        (lambda: None, "async def"),
        ([print, lambda a, b: None], "async def"),
        (never_runs, "async def"),
        ("OUTP OFF", "not text"),
        (b"OUTP OFF", "not text"),
        ([b"OUTP OFF"], "not text"),
        (7, "must be a function"),
    ],
)
def test_a_hook_that_could_not_work_is_refused_by_the_opener(role, hook, cure):
    with pytest.raises(TypeError, match=f"{role} .*{cure}"):
        open_device(mute().connect, LINES, watchdog=1, **{role: hook})


async def test_the_block_and_the_hooks_get_the_one_driver_that_was_made_before_connecting():
    class Driver:
        def __init__(self, device):
            seen.append(device.state)

    seen = []
    hooks = {"on_connect": seen.append, "on_close": seen.append}
    async with open_device(mute().connect, LINES, watchdog=1, driver=Driver, **hooks) as driver:
        assert isinstance(driver, Driver)
    assert seen == [DeviceState.CONNECTING, driver, driver]


async def test_a_driver_that_raises_leaves_nothing_connected():
    async def connect():
        pytest.fail("it connected")

    with pytest.raises(ZeroDivisionError):
        async with open_device(connect, LINES, watchdog=1, driver=lambda device: 1 / 0):
            pass


@pytest.mark.parametrize("method", ["request", "send", "request_until"])
async def test_before_write_is_called_after_the_wait_and_can_keep_a_request_off_the_wire(method):
    def refuse():
        raise CommandCancelled(f"too late at {trio.current_time() - start:g}")

    fake, more = mute(), [bool] if method == "request_until" else []
    async with open_device(fake.connect, LINES, watchdog=9) as device:
        start = trio.current_time()
        device.processor.enqueue_nowait(trio.sleep, 5)
        with pytest.raises(CommandCancelled, match="too late at 5"):
            await getattr(device, method)(b"no", *more, before_write=refuse)
        assert await device.request(b"?", before_write=lambda: None) == b"!"
        with pytest.raises(TypeError, match="before_write must be a plain function"):
            await getattr(device, method)(b"no", *more, before_write=trio.sleep_forever)
    assert fake.received == [b"?"]


def test_a_timeout_and_an_address_as_text_are_refused_with_the_cure():
    for opener in (partial(open_device, mute().connect, LINES), open_processor, ProcessorThread):
        with pytest.raises(TypeError, match="give watchdog="):
            opener(timeout=1)
    with pytest.raises(TypeError, match=r"TCP\(host, port\).*Visa"):
        open_device("TCPIP::192.0.2.7::INSTR", LINES, watchdog=1)
    with pytest.raises(TypeError, match=r"TCP\(host, port\) or Serial"):
        open_modbus("/dev/ttyUSB0")
    with pytest.raises(TypeError, match="give watchdog="):
        Serial("/dev/ttyUSB0", baudrate=9600, timeout=1)


def test_trios_calls_are_refused_in_asyncio_with_the_cure():
    async def main():
        with pytest.raises(RuntimeError, match="ProcessorThread"):
            async with open_device(mute().connect, LINES, watchdog=1):
                pass
        with pytest.raises(RuntimeError, match="ProcessorThread"):
            await CommandExecutor().run()
        with ProcessorThread() as thread:
            async with thread.open(open_poll(trio.sleep, 0, every=0.01)) as poll:
                with pytest.raises(RuntimeError, match=r"thread\.acall\(anext, readings\)"):
                    async for _ in poll:
                        pass
                readings = aiter(poll)
                assert (await thread.acall(anext, readings)).unwrap() is None

    asyncio.run(main())


async def test_an_outage_logs_no_traceback(caplog):
    fake, hooks = mute(), {"on_connect": lambda device: device.request(b"?")}
    async with open_device(fake.connect, LINES, watchdog=1, resync=Reconnect(), **hooks) as device:
        async with open_poll(device.request, b"?", every=1):
            await trio.sleep(0.5)
            for _ in range(20):
                fake.inject(Drop())
            await trio.sleep(90)
    assert any("has begun to fail: CommandTimeoutError" in text for text in caplog.messages)
    assert len(caplog.text.splitlines()) == len(caplog.records) < 20


@pytest.mark.parametrize("role", ["on_connect", "on_close"])
@pytest.mark.parametrize("text", ["OFF", b"OFF", ["OFF"]])
def test_modbus_refuses_text_as_a_hook(role, text):
    with pytest.raises(TypeError, match=f"{role} .*not text"):
        open_modbus(mute().connect, mode="tcp", **{role: text})
