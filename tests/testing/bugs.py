"""Seven ordinary concurrency bugs. Each scenario has its mend beside it, behind `is_mended`."""

from collections import deque

import trio

from trio_commands import CommandError
from trio_commands.devices import AwaitReply, Delimited, open_device
from trio_commands.testing import FakeDevice

LINES = Delimited(b"\n")


async def poll(times):
    """Healthy work, among whose steps the bad one has to be found."""
    for _ in range(times):
        await trio.sleep(0.25)


async def finally_with_no_shield(trial, is_mended):
    async def switch(state):
        await trio.sleep(0.5)
        states.append(state)

    states = ["off"]
    with trial.cancellable():
        await poll(10)
        try:
            await switch("on")
            await trio.sleep(60)
        finally:
            with trio.CancelScope(shield=is_mended):
                await switch("off")
    assert states[-1] == "off"


async def await_between_acquire_and_try(trial, is_mended):
    lock = trio.Lock()
    with trial.cancellable():
        await poll(20)
        await lock.acquire()
        if not is_mended:
            await trio.sleep(0.01)  # The relay settles.
        try:
            await poll(5)
        finally:
            lock.release()
    assert not lock.locked()


async def lost_wake_up(trial, is_mended):
    async def consume():
        await trio.sleep(3)
        while not items:
            if not is_mended:
                await trio.lowlevel.checkpoint()
            await lot.park()

    async def produce():
        await trio.sleep(3.04)
        items.append("item")
        lot.unpark_all()

    items, lot = [], trio.lowlevel.ParkingLot()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(consume)
        nursery.start_soon(produce)
        await poll(8)


async def log_closed_before_its_sampler_stops(trial, is_mended):
    async def sample():
        while True:
            await trio.sleep(0.5)
            assert is_open, "wrote to a closed log"

    is_open = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sample)
        await trio.sleep(4.95)
        is_open = is_mended
        await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    is_open = False


async def item_handed_to_a_cancelled_waiter(trial, is_mended):
    async def take():
        waiters.append(waiter := (trio.Event(), []))
        with trial.cancellable():
            try:
                await waiter[0].wait()
                kept.append(waiter[1].pop())
            finally:
                if is_mended:
                    kept.extend(waiter[1])
                if waiter in waiters:
                    waiters.remove(waiter)

    async def give():
        await poll(8)
        if waiters:
            event, slot = waiters.popleft()
            slot.append("item")
            event.set()
        else:
            kept.append("item")

    waiters, kept = deque(), []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take)
        nursery.start_soon(give)
    assert kept == ["item"]


async def locks_in_opposite_orders(trial, is_mended):
    async def take_both(first, second, after):
        await trio.sleep(after)
        async with first:
            await trio.sleep(0.01)
            async with second:
                pass

    a, b = trio.Lock(), trio.Lock()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take_both, a, b, 3)
        nursery.start_soon(take_both, *((a, b) if is_mended else (b, a)), 3.05)
        await poll(8)


async def cleanup_skipped_in_a_back_off(trial, is_mended):
    async def switch_off():
        with trio.CancelScope(shield=True):
            await trio.sleep(0.01)
        states.append("off")

    async def read():
        while True:
            try:
                return await device.request(b"read")
            except CommandError:
                pass
            except trio.Cancelled:
                await switch_off()
                raise
            try:
                await trio.sleep(0.5)  # The back-off.
            except trio.Cancelled:
                if is_mended:
                    await switch_off()
                raise

    states, fake = ["on"], FakeDevice(bytes.upper, LINES)
    trial.inject_faults(fake)
    resync = AwaitReply(lost_after=2)
    async with open_device(fake.connect, LINES, watchdog=1, resync=resync) as device:
        with trial.cancellable():
            for _ in range(5):
                await read()
            await switch_off()
    assert states[-1] == "off"


BUGS = [
    finally_with_no_shield,
    await_between_acquire_and_try,
    lost_wake_up,
    log_closed_before_its_sampler_stops,
    item_handed_to_a_cancelled_waiter,
    locks_in_opposite_orders,
    cleanup_skipped_in_a_back_off,
]
