import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_commands import CallbackCommand, Command, CommandPool, State, open_processor


class Sleep(Command):
    resets = 0

    def on_reset(self):
        self.resets += 1

    async def on_execute(self):
        await trio.sleep(1)


async def test_a_command_comes_back_as_new():
    pool, heard = CommandPool(Sleep, 1), []
    async with open_processor(watchdog=5) as processor:
        async with pool.lease() as first:
            await processor.run(first, name="once")
        async with pool.lease() as unused:
            unused.add_listener(heard.append)
        async with pool.lease() as again:
            assert (again.state, again.outcome, again.started) == (State.PENDING, None, False)
            await processor.run(again)
    assert again is first and (again.resets, again.name, heard) == (3, "Sleep", [])


async def test_one_released_early_returns_when_it_ends():
    pool = CommandPool(Sleep, 1)
    async with open_processor(watchdog=5) as processor:
        pool.release(command := processor.enqueue_nowait(pool.acquire_nowait()))
        with pytest.raises(trio.WouldBlock):
            pool.acquire_nowait()
        assert await pool.acquire() is command
        assert trio.current_time() == 1


@pytest.mark.parametrize("ending", ["cancelled pending", "cancelled running", "timed out"])
async def test_one_cut_off_while_running_is_replaced(ending, caplog):
    pool = CommandPool(Sleep, 1)
    async with open_processor(watchdog=0.5) as processor:
        async with pool.lease() as command:
            processor.enqueue_nowait(command)
            if ending != "cancelled pending":
                await wait_all_tasks_blocked()
            if ending != "timed out":
                command.cancel()
        assert (await pool.acquire() is command) == (ending == "cancelled pending")


@pytest.mark.parametrize(("signal", "is_reused"), [("finish", True), ("abort", False)])
async def test_a_late_callback_cannot_reach_the_next_use(signal, is_reused, caplog):
    class Measure(CallbackCommand):
        def on_execute(self):
            pass

    pool = CommandPool(Measure, 1)
    async with open_processor(watchdog=1) as processor:
        async with pool.lease() as command:
            processor.enqueue_nowait(command)
            await wait_all_tasks_blocked()
            getattr(command, signal)()
        assert (await pool.acquire() is command) == is_reused


def test_a_double_or_foreign_release():
    pool = CommandPool(Sleep, 1)
    pool.release(command := pool.acquire_nowait())
    for wrong in (command, Sleep()):
        with pytest.raises(RuntimeError, match="not on loan"):
            pool.release(wrong)


async def test_a_failing_factory_costs_no_place():
    pool = CommandPool(iter([None, Sleep()]).__next__, 1)
    with pytest.raises(TypeError, match="new Command"):
        await pool.acquire()
    assert isinstance(pool.acquire_nowait(), Sleep)
