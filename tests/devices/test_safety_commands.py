"""`OFF` reaches the device whatever came before, on any wire, and spoils no later reply."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.devices.wires import PATIENT, ask, assert_in_step, attempt, until
from trio_commands import CommandError, Halted
from trio_commands.chains import pipeline_builder
from trio_commands.devices import AwaitReply, DeviceState


class Scene:
    """Something goes wrong in `async with scene.open()`. Then the block is cancelled."""

    def __init__(self, peer, way, nursery):
        self.peer, self.way, self.nursery = peer, way, nursery

    async def switch_off(self, device, **options):
        await device.send(b"OFF", watchdog=PATIENT, **options)

    @asynccontextmanager
    async def open(self, *, mend=None, within=0, **options):
        """`within` is how long `OFF` takes, beyond the wait that `on_close` is allowed."""
        peer, is_urgent = self.peer, self.way == "urgent"
        if not is_urgent:
            options["on_close"] = self.switch_off
        with trio.CancelScope() as outer:
            async with peer.open(**options) as device:
                with trio.CancelScope() as inner:
                    try:
                        yield device
                        start = trio.current_time()
                        (inner if is_urgent else outer).cancel()
                        await trio.sleep_forever()
                    finally:
                        with trio.CancelScope(shield=True):
                            if is_urgent:
                                await self.switch_off(device, urgent=True)
                await peer.hears(b"OFF")
                self.check_time(start, within)
                if mend is not None:
                    await mend(device)
                await assert_in_step(device)
        await peer.hears(b"OFF")
        assert peer.received.count(b"OFF") == 1

    def check_time(self, start, within):
        assert not self.peer.is_virtual or trio.current_time() - start <= within + 1e-9

    async def answer_late(self, device):
        await self.peer.write(b"re:late\n")


@pytest.fixture(params=["urgent", "on_close"])
def scene(request, peer, nursery):
    return Scene(peer, request.param, nursery)


async def give_word(device):
    device.assume_in_sync()


async def test_after_a_lost_reply(scene, peer):
    async with scene.open(mend=give_word) as device:
        await peer.time_out(device, b"!lost")


async def test_after_a_long_operation_was_cancelled(scene, peer):
    async with scene.open(mend=scene.answer_late) as device:
        await peer.abandon(device.request, b"!late", watchdog=20)


async def test_after_an_exchange_with_no_is_last_was_cancelled(scene, peer, caplog):
    async def converse(payload, **options):
        async with device.exchange(**options) as x:
            await x.send(payload)
            await x.receive()

    async with scene.open(mend=give_word) as device:
        await peer.abandon(converse, b"!open")


async def test_while_lost_after_is_running(scene, peer):
    async with scene.open(mend=scene.answer_late, resync=AwaitReply(lost_after=10)) as device:
        await peer.abandon(device.request, b"!late")


async def test_after_the_peer_hung_up_while_a_reply_was_owed(scene, peer, caplog):
    async with scene.open(mend=scene.answer_late, within=0.05) as device:
        await peer.abandon(device.request, b"!late")
        peer.hang_up()


async def test_while_the_peer_is_offline(scene, peer, nursery, caplog):
    async def come_back():
        await trio.sleep(3.2 * peer.second)
        peer.is_offline = False

    async with scene.open(within=3.2 + 0.5 + 0.05) as device:
        peer.is_offline = True
        peer.hang_up()
        await device.wait_for(DeviceState.CONNECTING)
        nursery.start_soon(come_back)


async def test_while_on_connect_fails(scene, peer, caplog):
    async def on_connect(device):
        calls.append(len(peer.streams))
        if is_broken:
            raise ValueError("no login")

    async def mend(device):
        nonlocal is_broken
        is_broken = False
        await device.wait_for(DeviceState.READY)  # An attempt that has failed may be unwinding.

    calls, is_broken = [], False
    async with scene.open(on_connect=on_connect, mend=mend):
        is_broken = True
        peer.hang_up()
        await until(lambda: 2 in calls)


async def test_while_paused(scene):
    async def resume(device):
        device.processor.resume()

    async with scene.open(mend=resume) as device:
        device.processor.pause()


async def test_while_settling(scene, peer):
    async with scene.open() as device:
        await ask(device, b"a", delay_before_next=3 * peer.second)


async def test_ahead_of_a_thousand_requests(scene, peer):
    async def request(payload):
        with suppress(CommandError):
            await ask(device, payload)

    async def mend(device):
        assert b"queued" not in peer.received
        device.processor.cancel_pending()
        await scene.answer_late(device)

    async with scene.open(mend=mend) as device:
        scene.nursery.start_soon(request, b"!late")
        await peer.hears(b"!late")
        for _ in range(1000):
            scene.nursery.start_soon(request, b"queued")
        await until(lambda: len(device.processor.pending) == 1000)
    assert b"queued" not in peer.received


async def test_while_a_cancelled_chain_is_in_a_long_finally_block(scene, peer):
    async def wait(context):
        await trio.sleep_forever()

    async def linger(context):
        has_begun.set()
        await peer.hears(b"OFF")

    has_begun = trio.Event()
    chain = pipeline_builder().do_try().exec(wait).do_finally().exec(linger).end().build()
    async with scene.open() as device:
        command = device.processor.enqueue_nowait(chain.run, watchdog=PATIENT)
        await trio.sleep(peer.second / 10)
        command.cancel()
        await has_begun.wait()


async def test_a_write_that_was_woken_just_before_a_halt_does_not_go_out(peer, nursery):
    async def recipe():
        async with device.exchange(watchdog=PATIENT) as x:
            await is_stopping.wait()
            await x.send(b"!ON")

    async def stop():
        await device.send(b"!OFF")
        is_stopping.set()
        await wait_all_tasks_blocked()

    is_stopping = trio.Event()
    async with peer.open() as device:
        halted = attempt(nursery, recipe)
        await wait_all_tasks_blocked()
        await device.processor.run(stop, urgent=True, watchdog=PATIENT)
        device.processor.halt()
        await wait_all_tasks_blocked()
        assert await ask(device, b"a", urgent=True) == b"re:a"
    assert (halted.type, peer.received) == (Halted, [b"!OFF", b"a"])
