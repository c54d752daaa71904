"""No write that an urgent one has overtaken reaches the instrument."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.scpi.bench import Meter, give_up_after
from trio_commands import CommandCancelled, RecoveryError

WRITES = {
    "write": lambda smu: smu.write("OUTP ON"),
    "block": lambda smu: smu.write_block("DATA", b"a"),
    "query": lambda smu: smu.query("OUTP ON;*OPC?"),
    "no question mark": lambda smu: smu.query("print(smu.on())"),
    "priority": lambda smu: smu.write("OUTP ON", priority=9),
}
STOPS = {
    "write": lambda smu: smu.write("OUTP OFF", urgent=True),
    "patient": lambda smu: smu.write("OUTP OFF", urgent=True, start_within=5),
    "nested": lambda smu: smu.device.processor.run(smu.write, "OUTP OFF", urgent=True),
}


async def start(nursery, fn, *args):
    nursery.start_soon(fn, *args)
    await wait_all_tasks_blocked()


async def is_cancelled(write, smu):
    with pytest.raises(CommandCancelled, match="nothing was sent, since an urgent write"):
        await write(smu)


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("write", WRITES)
async def test_a_queued_write_is_cancelled_and_queries_and_later_writes_are_not(write, stop):
    async with (meter := Meter()).open() as smu:
        async with trio.open_nursery() as nursery:
            await start(nursery, smu.query, "ECHO? busy,1")
            await start(nursery, is_cancelled, WRITES[write], smu)
            await start(nursery, smu.query, "ECHO? 1")
            await start(nursery, STOPS[stop], smu)
            await start(nursery, smu.write, "VOLT 0")
        assert trio.current_time() == 1.05
    assert meter.messages == [b"ECHO? busy,1", b"OUTP OFF", b"ECHO? 1", b"VOLT 0"]


async def test_a_write_that_waits_for_room_is_cancelled():
    async with (meter := Meter()).open(max_pending=1) as smu, trio.open_nursery() as nursery:
        await start(nursery, smu.query, "ECHO? busy,1")
        for _ in range(3):
            await start(nursery, is_cancelled, WRITES["write"], smu)
        assert smu.device.processor.statistics().waiting_for_room == 2
        await smu.write("OUTP OFF", urgent=True)
    assert meter.messages == [b"ECHO? busy,1", b"OUTP OFF"]


@pytest.mark.parametrize("is_in_block", [False, True])
async def test_a_write_that_waits_for_an_owed_reply_is_cancelled(is_in_block):
    async def give_up_and_write(smu):
        await give_up_after(1, smu.query, "ECHO? slow,3")
        await is_cancelled(WRITES["write"], smu)

    async def in_block(smu):
        async with smu.device.processor.exclusive(watchdog=10):
            await give_up_and_write(smu)

    async with (meter := Meter()).open() as smu, trio.open_nursery() as nursery:
        nursery.start_soon(in_block if is_in_block else give_up_and_write, smu)
        await trio.sleep(2)
        await smu.write("OUTP OFF", urgent=True)
    assert meter.messages == [b"ECHO? slow,3", b"OUTP OFF"]


@pytest.mark.parametrize(("query", "cancels"), [("ECHO? 1", False), ("ABOR;*OPC?", True)])
async def test_an_urgent_query_cancels_writes_only_if_it_holds_a_command(query, cancels):
    async with (meter := Meter({b"ABOR;*OPC?": b"1\n"})).open() as smu:
        async with trio.open_nursery() as nursery:
            smu.device.processor.pause()
            if cancels:
                await start(nursery, is_cancelled, WRITES["write"], smu)
            else:
                await start(nursery, smu.write, "OUTP ON")
            assert await smu.query(query, urgent=True) == "1"
            smu.device.processor.resume()
        assert (b"OUTP ON" not in meter.messages) == cancels


async def test_an_urgent_write_does_not_cancel_another():
    async with (meter := Meter()).open() as smu, trio.open_nursery() as nursery:
        await start(nursery, smu.query, "ECHO? busy,1")
        await start(nursery, STOPS["patient"], smu)
        await smu.write("ABOR", urgent=True)
    assert meter.messages == [b"ECHO? busy,1", b"ABOR", b"OUTP OFF"]


async def test_a_stop_that_could_not_be_sent_still_cancels_what_it_overtook(caplog):
    async with (meter := Meter()).open() as smu, trio.open_nursery() as nursery:
        smu.device.processor.pause()
        await start(nursery, is_cancelled, WRITES["write"], smu)
        meter.wire.power_off()
        await wait_all_tasks_blocked()
        with pytest.raises(RecoveryError):
            await smu.write("OUTP OFF", urgent=True)
        meter.wire.power_on()
        await trio.sleep(60)
        smu.device.processor.resume()
    assert meter.messages == []


async def test_a_write_of_on_connect_is_not_cancelled_since_it_would_all_run_again():
    async def set_up(smu):
        await smu.write("*RST")
        await give_up_after(1, smu.query, "ECHO? slow,3")
        await smu.write("VOLT 1")

    async with (meter := Meter()).open(on_connect=set_up, wait=False) as smu:
        await trio.sleep(2)
        await smu.write("OUTP OFF", urgent=True)
        await trio.sleep(60)
    assert meter.messages == [b"*RST", b"ECHO? slow,3", b"OUTP OFF", b"VOLT 1"]
