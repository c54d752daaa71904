"""After a signal the program unwinds, once and in silence, and its files lose nothing."""

import gzip
import signal
import time
from signal import SIGTERM
from textwrap import dedent, indent

import pytest

from tests.endings.bench import KINDS, RUNS, kinds, long, posix_only

pytestmark = posix_only
SIGHUP, SIGQUIT = getattr(signal, "SIGHUP", None), getattr(signal, "SIGQUIT", None)
ROWS = [f"{number},1.5" for number in range(300)]  # Too few to fill the file's buffer.
SWEEPS = """
    opening = heater
    async def work(device):
        for number in range(300):
            log.write(f"{number},1.5\\n")
        while True:
            await device.request(b"ON")
"""
HEATS = 'opening, work = heater, says(b"ON")'


def inside(header, program):
    return f"{header}\n{indent(dedent(program), '    ')}"


def end(bench, number=SIGTERM):
    """Signal the program once it heats. It must switch off, and die of that in silence."""
    bench.hears("ON")
    bench.dawdle(0.02)
    bench.child.send_signal(number)
    assert (bench.status(), bench.heard[-1], bench.errors) == (-number, "OFF", "")


@pytest.fixture
def csv(tmp_path):
    return tmp_path / "log.csv"


# Files


@pytest.mark.parametrize("run", RUNS)
@kinds("trio", "blocking", "asyncio")
def test_a_with_block_closes_its_file(bench, csv, kind, run):
    """A gzip file is whole only if it was closed, so no flush can pass for the unwinding."""
    header = f"import gzip\nwith gzip.open({str(csv)!r}, 'wt') as log:"
    bench.start(SWEEPS, inside(header, KINDS[kind]))
    end(bench, (SIGTERM, SIGHUP, SIGQUIT)[(run + len(kind)) % 3])
    assert gzip.decompress(csv.read_bytes()).decode().split() == ROWS


@kinds("no with")
def test_a_file_that_is_never_closed_is_flushed_and_so_is_stdout(bench, csv, kind):
    bench.start(f"log = open({str(csv)!r}, 'w')\nprint('kept')", SWEEPS, KINDS[kind])
    end(bench)
    assert (csv.read_text().split(), bench.output) == (ROWS, "kept\n")


@long
def test_a_main_thread_that_never_unwinds_gets_5_s_and_one_exit_and_loses_no_row(bench, csv):
    program = f"""
        log = open({str(csv)!r}, "w")
        thread = ProcessorThread()
        device = thread.enter(heater())
        threading.Thread(target=thread.call, args=[work, device], daemon=True).start()
        while True:
            try:
                time.sleep(600)
            except SystemExit:
                print("exit")
    """
    child = bench.start(SWEEPS, program)
    bench.hears("ON")
    signalled_at = time.monotonic()
    child.terminate()
    bench.hears("OFF")
    end(bench)
    assert time.monotonic() - signalled_at >= 5
    assert (csv.read_text().split(), bench.output) == (ROWS, "exit\n")


@long
def test_a_full_pipe_that_nobody_reads_keeps_neither_the_rows_nor_the_process(bench, csv):
    fills_stdout = """
        os.set_blocking(1, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(1, b"x")
        os.set_blocking(1, True)
        sys.stdout = open(1, "w", closefd=False)
        print("one more")
    """
    child = bench.start(f"log = open({str(csv)!r}, 'w')", fills_stdout, SWEEPS, KINDS["trio"])
    bench.hears("ON")
    child.terminate()
    assert (child.wait(60), csv.read_text().split()) == (-SIGTERM, ROWS)


def test_a_forked_child_does_not_write_its_parents_rows_a_second_time(bench, csv):
    program = f"""
        log = open({str(csv)!r}, "w")
        log.write("the parent's")
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.wait()[1])
            sys.exit(status != -signal.SIGTERM)
        async def work(device):
            signal.raise_signal(signal.SIGTERM)
            await trio.sleep_forever()
        opening = heater
    """
    bench.start(program, KINDS["trio"])
    assert (bench.status(), bench.heard, csv.read_text()) == (0, ["OFF"], "the parent's")


# One SystemExit


@kinds("open_all", "blocking")
def test_a_finally_that_saves_the_data_is_cut_by_no_later_signal(bench, kind):
    saves = """
        except SystemExit as exit:
            print(exit.code, flush=True)
            input()
            print("saved")
    """
    child = bench.start(HEATS, inside("try:", KINDS[kind]), saves)
    bench.hears("ON")
    child.terminate()
    assert child.stdout.readline() == "143\n"
    for number in (SIGTERM, SIGHUP, SIGQUIT):
        child.send_signal(number)
        time.sleep(0.01)
    print(file=child.stdin, flush=True)
    assert (bench.status(), bench.output, bench.errors) == (-SIGTERM, "saved\n", "")


@pytest.mark.parametrize("second", ["SIGHUP", "SIGINT"])
@kinds("no with")
def test_a_second_signal_that_lands_inside_the_handler_changes_nothing(bench, kind, second):
    """A terminal that closes sends SIGHUP twice, once from the kernel and once from the shell."""
    lands = f"""
        def land(frame, event, _):
            if event == "call" and frame.f_code.co_name == "silence_dead_outputs":
                sys.setprofile(None)
                signal.raise_signal(signal.{second})
        sys.setprofile(land)
    """
    child = bench.start(HEATS, lands, KINDS[kind])
    bench.hears("ON")
    child.send_signal(SIGHUP)
    assert (bench.status(), bench.heard[-1]) == (-SIGHUP, "OFF")


def test_outside_trio_the_exit_comes_at_the_signal_and_nothing_can_be_switched_on(bench):
    program = """
        thread = ProcessorThread()
        device = thread.enter(heater(says(b"HOLD", b"OFF")))
        try:
            thread.call(device.request, b"ON")
            while True:
                time.sleep(0.01)
        finally:
            for attempt in (
                lambda: thread.call(device.request, b"ON", urgent=True),
                lambda: thread.enter(heater(on_connect=says(b"ON"))),
            ):
                try:
                    attempt()
                except Halted:
                    print("halted", flush=True)
    """
    child = bench.start(program)
    bench.hears("ON")
    child.terminate()
    assert [child.stdout.readline() for _ in range(2)] == ["halted\n"] * 2
    bench.release()
    assert (bench.status(), bench.heard, bench.errors) == (-SIGTERM, ["ON", "HOLD", "OFF"], "")


def test_in_trio_a_block_is_cancelled_only_once_every_device_is_safe(bench):
    program = """
        async def slow(device):
            await trio.sleep(0.2)
            await device.request(b"OFF")
            print("safe")

        async def hold(on_close, line):
            try:
                async with heater(on_close) as device:
                    await device.send(line)
                    await trio.sleep_forever()
            except SystemExit:
                print("exit")
                raise

        async def main():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(hold, lambda _: None, b"!quick")
                nursery.start_soon(hold, slow, b"!slow")
        trio.run(main)
    """
    child = bench.start(program)
    bench.hears("!quick", "!slow")
    child.terminate()
    assert (bench.status(), bench.errors) == (-SIGTERM, "")
    assert bench.output.split()[:2] == ["safe", "exit"]


# Noise


@kinds("trio")
def test_polls_queued_jobs_and_chains_that_the_signal_stops_log_nothing(bench, kind):
    work = """
        from trio_commands import open_poll
        from trio_commands.chains import CommandExecutor
        async def work(device):
            async def chain(_):
                await device.request(b"chain")
            async with open_poll(device.request, b"poll", every=0.001):
                async with CommandExecutor(chain).open_run():
                    for _ in range(3):
                        device.processor.enqueue_nowait(device.request, b"ON")
                    for _ in range(1000):
                        device.processor.enqueue_nowait(device.request, b"queued")
                    await trio.sleep_forever()

        async def off(device):
            await trio.sleep(0.05)  # The poll has time to fail.
            await device.request(b"OFF")
        opening = lambda: heater(off)
    """
    bench.start(work, KINDS[kind])
    end(bench)


@long
def test_other_threads_and_submitted_jobs_end_in_silence(bench):
    program = """
        def heat():
            while True:
                thread.call(device.request, b"ON")
        with ProcessorThread(watchdog=60) as thread:
            device = thread.enter(heater())
            threading.Thread(target=heat).start()
            [thread.submit(heat) for _ in range(5)][-1].result()
    """
    bench.start(program)
    end(bench)


@long
def test_a_bug_in_a_finally_is_still_shown(bench):
    child = bench.start(HEATS, inside("try:", KINDS["trio"]), "finally: 1 / 0")
    bench.hears("ON")
    child.terminate()
    assert bench.status() == -SIGTERM and "ZeroDivisionError" in bench.errors


# An on_close that needs another device


OPENS_A_RELAY = """
    async def off(_):
        async with heater(says(b"RELAY CLOSED")) as relay:
            await relay.request(b"HOLD")
            await relay.request(b"RELAY OFF")
    opening = lambda: heater([off, says(b"OFF")])
"""


@kinds("trio")
def test_an_on_close_may_open_a_device_after_the_signal(bench, kind):
    bench.release()
    bench.start(OPENS_A_RELAY, 'work = says(b"ON")', KINDS[kind])
    end(bench)
    assert bench.heard[-4:] == ["HOLD", "RELAY OFF", "RELAY CLOSED", "OFF"]


@kinds("trio")
def test_a_signal_leaves_alone_a_device_that_an_on_close_has_opened(bench, kind):
    child = bench.start(OPENS_A_RELAY, "work = lambda _: 1 / 0", KINDS[kind])
    bench.hears("HOLD")
    child.terminate()
    time.sleep(0.1)
    bench.release()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["HOLD", "RELAY OFF", "RELAY CLOSED", "OFF"])


@pytest.mark.parametrize("body", ["trio.sleep_forever()", "device.processor.run(trio.sleep, 50)"])
def test_a_device_stays_open_for_the_on_close_of_another(bench, body):
    """The signal ends the second body at once, with `Halted`. The first has to be cancelled."""
    program = f"""
        async def off(_):
            await trio.sleep(0.2)
            await device.request(b"OFF", urgent=True)

        async def main():
            global device
            async with heater(off), heater(None) as device:
                await device.send(b"!ON")
                await {body}
        trio.run(main)
    """
    child = bench.start(program)
    bench.hears("!ON")
    child.terminate()
    assert (bench.status(), bench.heard, bench.errors) == (-SIGTERM, ["!ON", "OFF"], "")


ROLLS_BACK = """
    from trio_commands import open_processor
    from trio_commands.chains import CommandExecutor, TryCatch

    async def main():
        async with heater(ON_CLOSE) as device, open_processor(watchdog=600) as processor:
            block = TryCatch().add(lambda _: device.request(b"ON")).add(lambda _: trio.sleep(600))
            block.do_rollback().add(lambda _: print("rollback", flush=True))
            block.add(lambda _: device.request(b"RESTORE", urgent=True))
            await processor.run(CommandExecutor(block).command())
    trio.run(main)
"""


def test_after_a_signal_a_rollback_reaches_no_device(bench):
    bench.start('ON_CLOSE = says(b"OFF")', ROLLS_BACK)
    end(bench)
    assert (bench.heard, bench.output) == (["ON", "OFF"], "rollback\n")


def test_with_no_on_close_a_signal_runs_no_rollback(bench):
    child = bench.start("ON_CLOSE, thread = None, ProcessorThread()", ROLLS_BACK)
    bench.hears("ON")
    child.send_signal(SIGTERM)
    assert (bench.status(), bench.heard, bench.output, bench.errors) == (-SIGTERM, ["ON"], "", "")
