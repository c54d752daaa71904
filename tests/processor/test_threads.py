"""Submitting and signalling from other threads."""

import contextvars
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import pytest
import trio

from tests.helpers import fail, noop
from trio_commands import (
    CallbackCommand,
    Command,
    CommandCancelled,
    CommandError,
    CommandPool,
    CommandTimeoutError,
    LambdaCommand,
    State,
    current_command,
    open_processor,
    open_queue,
)
from trio_commands.chains import ChainInterrupted, CommandExecutor, conditional, manual, retry
from trio_commands.devices import Delimited, open_device
from trio_commands.testing import FakeDevice, check_invariants

pytestmark = pytest.mark.real_time
in_thread = trio.to_thread.run_sync


def on_a_new_thread(fn, *args):
    """Blocks the caller, so that the Trio thread can do nothing meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.001)


async def test_a_future_follows_its_command(caplog):
    async def read():
        return var.get()

    def submit():
        var.set("submitter")
        send = processor.enqueue_from_thread
        assert send(read).result() == "submitter"
        assert isinstance(send(fail, OSError()).exception(), OSError)
        stalls = send(trio.sleep_forever, watchdog=0.05)
        assert isinstance(send(noop, start_within=0.001).exception(), CommandTimeoutError)
        assert isinstance(stalls.exception(), CommandTimeoutError)
        assert isinstance(send(LambdaCommand(Command.cancel)).exception(), CommandCancelled)
        (unwanted := LambdaCommand(print)).cancel()
        assert wait([future := send(unwanted)]).done == {future} and future.cancelled()

    var = contextvars.ContextVar("var")
    async with open_queue() as processor:
        await in_thread(submit)


@pytest.mark.parametrize("where", ["in the mail", "in line", "as it starts"])
async def test_cancelling_the_future_cancels_a_pending_command(where, log):
    async with open_queue() as processor:
        processor.pause()
        future = on_a_new_thread(processor.enqueue_from_thread, log.work, "ran")
        if where == "in the mail":
            assert future.cancel()
        else:
            await until(lambda: processor.pending)
            processor.resume()
            if where == "in line":
                assert future.cancel()
            else:
                assert super(type(future), future).cancel()  # Its message has not arrived yet.
        await until(lambda: wait([future], timeout=0).done)
    assert log == [] and processor.statistics().cancelled == 1


async def test_a_full_queue_blocks_the_thread_and_the_close_drains_what_it_sent():
    def submit():
        for n in range(3):
            futures.append(processor.enqueue_from_thread(trio.sleep, 0, name=str(n)))

    futures = []
    async with trio.open_nursery() as nursery, open_queue(max_pending=2) as processor:
        processor.pause()
        nursery.start_soon(in_thread, submit)
        await until(lambda: processor.statistics().waiting_for_room)
        assert len(futures) == 2
        with pytest.raises(trio.WouldBlock):
            processor.enqueue_from_thread(noop)
        processor.resume()
    assert [future.result() for future in futures] == [None] * 3


async def test_waiting_from_a_commands_thread_is_refused():
    def blocking():
        future = processor.enqueue_from_thread(noop)
        trio.from_thread.run(trio.lowlevel.checkpoint)
        for deadlock in (future.result, partial(processor.enqueue_from_thread, noop)):
            with pytest.raises(RuntimeError, match="deadlock"):
                deadlock()
        return trio.from_thread.run(processor.run, lambda: trio.sleep(0)) is None

    async with open_queue(max_pending=1) as processor:
        assert await processor.run(in_thread, blocking)
        await processor.wait_idle()
        with pytest.raises(RuntimeError, match="deadlock"):
            processor.enqueue_from_thread(noop).exception()


@pytest.mark.parametrize("by", ["cancel", "abort", "watchdog", "caller"])
async def test_a_thread_can_poll_cancel_requested(by):
    def poll():
        command = current_command()
        if by in ("cancel", "abort"):
            getattr(command, by)()
        while not command.cancel_requested:
            threading.Event().wait(0.001)
        seen.append(trio.from_thread.run_sync(lambda: command.cancel_requested))

    seen = []
    async with open_processor(watchdog=0.2 if by == "watchdog" else 30) as processor:
        with trio.move_on_after(0.2 if by == "caller" else 30):
            try:
                await processor.run(in_thread, poll)
            except CommandError:
                assert by != "caller"
    assert seen == [True]


async def test_a_contextvar_set_in_a_thread_reaches_from_thread_run():
    async def read():
        return var.get()

    def blocking():
        var.set("thread")
        return trio.from_thread.run(read)

    var = contextvars.ContextVar("var", default="unset")
    async with open_queue() as processor:
        command = processor.enqueue_nowait(in_thread, blocking)
    assert command.unwrap() == "thread"


async def test_every_signal_works_from_a_thread(caplog):
    heard = []
    async with open_processor(watchdog=30) as processor:
        processor.add_listener(lambda _: heard.append(threading.get_ident()))
        for signal, state in (
            ("finish", State.FINISHED),
            ("abort", State.ABORTED),
            ("cancel", State.CANCELLED),
        ):
            command = processor.enqueue_nowait(LambdaCommand(lambda _: None))
            await until(lambda command=command: command.started)
            on_a_new_thread(command.reset_watchdog, 1000)
            on_a_new_thread(getattr(command, signal))
            assert await command.wait() is state and command.deadline > trio.current_time() + 900
    assert set(heard) == {threading.get_ident()}
    async with trio.open_nursery() as nursery:
        nursery.start_soon((unsubmitted := LambdaCommand(print)).wait)
        await in_thread(unsubmitted.cancel)


async def test_a_chain_can_be_steered_from_a_thread():
    def answer(chain):
        chain.add(manual(lambda _, chain: on_a_new_thread(chain.fail, OSError())))
        chain.next()

    def from_a_timer(ctx, chain):
        threading.Timer(0.001, answer, [chain]).start()

    with pytest.raises(OSError):
        await CommandExecutor(manual(from_a_timer)).run()
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(lambda ctx: in_thread(ctx.interrupt), lambda _: 1 / 0).run()
    done = []
    async with CommandExecutor().open_continuous() as run:
        await in_thread(lambda: [run.add(lambda _, n=n: done.append(n)) for n in range(1000)])
        await run.wait_idle()
        await in_thread(run.interrupt)
        await run.wait()
    assert done == list(range(1000))


def test_a_callback_after_the_run_has_ended_is_ignored():
    async def main():
        with trio.move_on_after(0.01):
            async with open_queue() as processor:
                await processor.run(LambdaCommand(late.append))
        with trio.move_on_after(0.01):
            await CommandExecutor(manual(lambda *both: late.extend(both))).run()

    late = []
    trio.run(main)
    command, ctx, chain = late
    for signal in (command.finish, command.abort, command.cancel, chain.next, ctx.interrupt):
        signal()
        on_a_new_thread(signal)
    assert command.state is State.CANCELLED


async def test_a_trio_only_method_names_the_right_one_and_corrupts_nothing():
    def call(method, *args):
        result = method(*args)
        return result.send(None) if hasattr(result, "send") else result

    pool, wire = CommandPool(CallbackCommand, 1), FakeDevice(bytes, Delimited(b"\n"))
    async with (
        open_device(wire.connect, Delimited(b"\n"), watchdog=30) as device,
        CommandExecutor().open_continuous() as run,
        pool.lease() as leased,
    ):
        processor = device.processor
        command = processor.enqueue_nowait(noop)
        calls = [(m, noop) for m in (processor.run, processor.enqueue, processor.enqueue_nowait)]
        calls += [(processor.exclusive(watchdog=1).__aenter__,), (command.wait,)]
        calls += [(device.request, b"a"), (device.send_now, b"a"), (device.assume_in_sync,)]
        calls += [(run.wait,), (run.wait_idle,), (pool.acquire_nowait,), (pool.release, leased)]
        calls += [(processor.add_listener, print), (command.add_listener, print)]
        names = "pause resume cancel_all cancel_pending require_recovery wait_idle"
        calls += [(getattr(processor, name),) for name in names.split()]
        for arguments in calls:
            with pytest.raises(RuntimeError, match=r"use .*(from_thread|futures)"):
                on_a_new_thread(call, *arguments)
        assert await device.request(b"a") == b"a"
    assert processor.statistics().finished == 2


async def test_eight_threads_at_once(caplog):
    """STRESS_COMMANDS=100000 runs it at full length."""
    each = int(os.environ.get("STRESS_COMMANDS", 4000)) // 8

    class Work(CallbackCommand):
        def __init__(self, who, number, answers):
            self.who, self.number, self.answers = who, number, answers

        def on_execute(self):
            started[self.who].append(self.number)
            if self.answers:
                self.finish()

    def submit(who):
        choose, recent = random.Random(who), []
        try:
            for number in range(2 * each):
                command = Work(who, number, answers=choose.random() < 0.97)
                future = processor.enqueue_from_thread(command)
                future.add_done_callback(resolved.append)
                futures.append(future)
                recent = [*recent[-20:], (command, future)]
                command, future = choose.choice(recent)
                choose.choice(
                    [command.cancel, command.finish, command.abort, future.cancel, *[int] * 8]
                )()
        except trio.ClosedResourceError:
            pass

    caplog.set_level("CRITICAL", "trio_commands")
    started, futures, resolved = [[] for _ in range(8)], [], []
    threads = [threading.Thread(target=submit, args=[who]) for who in range(8)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        async with open_processor(watchdog=0.002, max_pending=50) as processor:
            with check_invariants(processor):
                for thread in threads:
                    thread.start()
                while len(futures) < 8 * each:
                    processor.pause()
                    await trio.sleep(0.001)
                    processor.resume()
                    await trio.sleep(0.005)
    finally:
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join(30)
    assert not any(thread.is_alive() for thread in threads)
    assert all(numbers == sorted(set(numbers)) for numbers in started)
    assert Counter(resolved) == Counter(futures) and not wait(futures, timeout=0).not_done
    stats = processor.statistics()
    assert stats.finished + stats.cancelled + stats.aborted + stats.watchdog == len(futures)
    assert min(stats.finished, stats.cancelled, stats.aborted, stats.watchdog) > 0


async def test_start_within_counts_from_the_threads_call(clock, caplog):
    async with open_queue() as processor:
        future = on_a_new_thread(partial(processor.enqueue_from_thread, noop, start_within=1))
        clock.jump(1)
    assert isinstance(future.exception(), CommandTimeoutError)


async def test_waiting_from_a_recoverys_thread_is_refused():
    def blocking():
        with pytest.raises(RuntimeError, match="deadlock"):
            processor.enqueue_from_thread(noop).result(timeout=5)

    async with open_queue(recover=partial(in_thread, blocking)) as processor:
        processor.require_recovery()
        await processor.run(noop)


async def test_ctrl_c_in_a_submitting_thread_does_not_lose_later_calls(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    async with open_queue() as processor:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(trio.lowlevel.TrioToken, "run_sync_soon", interrupt)
            on_a_new_thread(processor.enqueue_from_thread, noop)
        await until(on_a_new_thread(processor.enqueue_from_thread, noop).done)


async def test_no_step_starts_once_a_threads_interrupt_has_returned(log):
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(lambda ctx: on_a_new_thread(ctx.interrupt), log).run()
    assert log == []


@pytest.mark.parametrize("wrapper", ["conditional", "retry"])
async def test_no_wrapped_step_starts_after_a_threads_interrupt_either(wrapper, log, caplog):
    def attempt(ctx):
        log("attempt")
        on_a_new_thread(ctx.interrupt)
        raise OSError

    def predicate(ctx):
        with suppress(OSError):
            attempt(ctx)
        return True

    step = (
        conditional(predicate, log)
        if wrapper == "conditional"
        else retry(attempt, on=OSError, backoff=0)
    )
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(step).run()
    assert log.names == ["attempt"]
