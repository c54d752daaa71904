import gc
import weakref

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.helpers import logged_errors, noop
from trio_commands import State, open_queue

PENDING, RUNNING, FINISHED, CANCELLED, *_ = State


async def test_listeners_hear_each_transition_until_removed():
    everything, own, removed, late = [], [], [], []
    async with open_queue() as processor:
        processor.add_listener(lambda command: everything.append(command.state))
        command = processor.enqueue_nowait(noop)
        command.add_listener(lambda command: own.append(command.state))
        command.add_listener(lambda _: remove())
        remove = command.add_listener(removed.append)
        await command.wait()
        command.add_listener(late.append)()
        await processor.run(noop)
    assert everything == [PENDING, RUNNING, FINISHED] * 2
    assert (own, removed, late) == ([RUNNING, FINISHED], [], [command])


@pytest.mark.parametrize("way", ["enqueue", "run"])
@pytest.mark.parametrize("heard", [[PENDING], [PENDING, RUNNING]])
async def test_when_a_listener_cancels_the_later_ones_still_hear_in_order(log, heard, way):
    states = []
    async with open_queue() as processor:
        processor.add_listener(lambda command: command.state is heard[-1] and command.cancel())
        processor.add_listener(lambda command: states.append(command.state))
        try:
            await getattr(processor, way)(log.work, "body")
        except Exception as error:
            assert (way, error.command.state) == ("run", CANCELLED)
    assert (states, log) == ([*heard, CANCELLED], [])


async def test_a_listener_may_submit(log):
    def again(command):
        if command.state is FINISHED and len(log) < 3:
            processor.enqueue_nowait(log.work, len(log), 1)

    async with open_queue() as processor:
        processor.add_listener(again)
        processor.enqueue_nowait(noop)
        await processor.wait_idle()
        assert trio.current_time() == 3


async def test_a_listeners_error_is_logged_and_changes_nothing(caplog):
    async with open_queue() as processor:
        processor.add_listener(lambda _: 1 / 0)
        processor.add_observer(lambda _: 1 / 0)
        await processor.run(noop)
    assert [type(error) for error in logged_errors(caplog)] == [ZeroDivisionError] * 6


@pytest.mark.parametrize("state", [PENDING, RUNNING, FINISHED])
@pytest.mark.parametrize("way", ["enqueue", "run", "exclusive"])
async def test_a_listener_that_exits_does_not_strand_the_command(state, way):
    def leave(command):
        if command.state is state:
            raise SystemExit

    heard = []
    with pytest.raises(SystemExit):
        async with open_queue() as processor:
            processor.add_listener(leave)
            processor.add_listener(lambda command: heard.append(command.state))
            if way == "exclusive":
                async with processor.exclusive(watchdog=1):
                    pass
            else:
                await getattr(processor, way)(noop)
    assert state in heard and heard[-1].is_terminal


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("subscribe", "signal"),
    [
        ("add_listener", "cancel"),
        ("add_listener", "submit"),
        ("add_observer", "cancel"),
        ("add_observer", "submit"),
        ("add_observer", "progress"),
    ],
)
async def test_an_exit_on_a_threads_signal_ends_the_block(subscribe, signal):
    def leave(_):
        remove()
        raise SystemExit

    with pytest.raises(SystemExit):
        async with open_queue() as processor:
            running = processor.enqueue_nowait(trio.sleep_forever)
            pending = processor.enqueue_nowait(noop)
            await wait_all_tasks_blocked()
            remove = getattr(processor, subscribe)(leave)
            signals = {
                "cancel": pending.cancel,
                "submit": lambda: processor.enqueue_from_thread(noop),
                "progress": lambda: running.report_progress(1, 2),
            }
            await trio.to_thread.run_sync(signals[signal])
            await trio.sleep_forever()
    assert (running.state, pending.state, processor.pending) == (CANCELLED, CANCELLED, ())


async def test_a_closed_processor_frees_its_listeners_without_the_collector():
    def listener(_):
        pass

    gc.disable()
    try:
        async with open_queue() as processor:
            processor.add_listener(listener)
        freed = weakref.ref(listener)
        del processor, listener
        assert freed() is None
    finally:
        gc.enable()
