"""SIGTERM and SIGHUP, in real processes. `SIGNAL_RUNS=100` tries more moments."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import trio

from tests.devices.wires import LINES, fake_device
from tests.endings.bench import KINDS, RUNS, default_signals, posix_only
from trio_commands import ProcessorThread
from trio_commands.testing import FakeDevice

pytestmark = posix_only
SIGHUP = getattr(signal, "SIGHUP", None)
HEATS = 'opening, work = heater, says(b"ON")'
HEATS_ONCE = """
    async def work(device):
        await device.request(b"ON")
        await trio.sleep_forever()
"""


# Each kind of ending


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_busy_program_switches_off_and_then_dies_of_the_signal(bench, kind, run):
    child, number = bench.start(HEATS, KINDS[kind]), (SIGTERM, SIGHUP)[(run + len(kind)) % 2]
    bench.hears("ON")
    bench.dawdle(0.02)
    child.send_signal(number)
    assert bench.status() == -number
    assert bench.heard[-1] == "OFF" and bench.heard.count("OFF") == 1


def on_a_terminal(bench, *parts, controls=True):
    """Returns the other end of the program's terminal. Closing that is a hang-up."""
    import fcntl
    import termios

    def log_in():
        default_signals()
        if controls:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    master, slave = os.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
    bench.start(*parts, **ends, start_new_session=True, preexec_fn=log_in)
    os.close(slave)
    return master


PRINTS = """
    async def off(device):
        print("switching off", flush=True)
        await device.request(b"OFF")
    opening = lambda: heater(off)
"""


@pytest.mark.parametrize("kind", ["trio", "no with"])
def test_the_terminal_closes_and_on_close_prints(bench, kind):
    terminal = on_a_terminal(bench, PRINTS, HEATS_ONCE, KINDS[kind])
    bench.hears("ON")
    os.close(terminal)
    assert (bench.status(), bench.heard) == (-SIGHUP, ["ON", "OFF"])


def test_a_print_meets_the_closed_terminal_before_the_shell_has_passed_the_signal_on(bench):
    work = """
        async def work(device):
            print(await device.request(b"HOLD"))
    """
    terminal = on_a_terminal(bench, PRINTS, work, KINDS["trio"], controls=False)
    bench.hears("HOLD")
    os.close(terminal)
    bench.release()
    assert bench.status() > 0 and bench.heard[-1] == "OFF"


def test_the_reader_of_its_output_dies_just_after_the_signal_as_tee_does(bench):
    off = """
        async def off(device):
            await device.request(b"HOLD")
            print("switching off", flush=True)
            await device.request(b"OFF")
        opening = lambda: heater(off)
    """
    reading, writing = os.pipe()
    child = bench.start(off, HEATS_ONCE, KINDS["trio"], stdout=writing)
    os.close(writing)
    bench.hears("ON")
    child.send_signal(SIGHUP)
    bench.hears("HOLD")
    os.close(reading)
    bench.release()
    assert (bench.status(), bench.heard[-1]) == (-SIGHUP, "OFF")


def can_unshare():
    command = ["unshare", "-Urpf", "true"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


def test_process_1_exits_with_128_plus_the_signal(bench):
    if not can_unshare():
        pytest.skip("needs a PID namespace")
    through = ["unshare", "-Urpf", "--kill-child"]
    pid = bench.start("assert os.getpid() == 1", HEATS, KINDS["trio"], through=through).pid
    bench.hears("ON")
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), SIGTERM)
    assert (bench.status(), bench.heard[-1]) == (128 + SIGTERM, "OFF")


@pytest.mark.parametrize("call", ["thread.call(main)", "asyncio.run(thread.acall(main))"])
def test_a_device_may_be_opened_inside_a_call(bench, call):
    program = """
        async def main():
            async with heater() as device:
                while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                    await trio.sleep(0.01)
                await work(device)
        thread = ProcessorThread()
    """
    child = bench.start(HEATS_ONCE, program, call)
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON", "OFF"])


def test_a_qt_program_with_a_timer_switches_off(bench):
    pytest.importorskip("PySide6")
    program = """
        sys.path.append("examples")
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
        import qt_window

        def on_start(window):
            window.run.interrupt()  # Now only the timer runs Python.
            device = (thread := ProcessorThread()).enter(heater())
            threading.Timer(0.2, thread.call, [device.request, b"ON"]).start()
        qt_window.main(on_start)
    """
    child = bench.start(program)
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON", "OFF"])


# Between the signal and the death


def test_devices_on_all_threads_close_side_by_side_and_further_signals_change_nothing(bench):
    program = """
        def slow(name):
            return heater(says(b"HOLD " + name, b"OFF " + name))
        ProcessorThread().enter(slow(b"a"))
        async def main():
            async with slow(b"b"), slow(b"c") as device:
                await work(device)
        trio.run(main)
    """
    child = bench.start(HEATS_ONCE, program)
    bench.hears("ON")
    child.send_signal(SIGHUP)
    bench.hears("HOLD a", "HOLD b", "HOLD c")
    for number in (SIGHUP, SIGTERM, SIGINT, SIGINT):
        child.send_signal(number)
        time.sleep(0.01)
    bench.release()
    assert bench.status() == -SIGHUP
    assert sorted(bench.heard[4:]) == ["OFF a", "OFF b", "OFF c"]


def test_after_the_signal_nothing_else_is_written_and_no_block_begins_or_goes_on(bench):
    program = """
        async def off(device):
            await tried_all.wait()
            await trio.sleep(0.1)
            await device.request(b"OFF")

        async def exchange(device):
            async with device.exchange(urgent=True) as x:
                await x.send(b"exchange")

        async def open_another():
            try:
                async with heater(None, on_connect=says(b"login")):
                    print("opened", flush=True)
            except Halted:
                print("halted", flush=True)

        async def main():
            async with trio.open_nursery() as nursery, heater(off) as first:
                async with heater(None) as other:
                    with contextlib.suppress(Halted):
                        await other.request(b"!ON")
                    nursery.start_soon(open_another)
                    other.processor.clear_halt()
                    other.assume_in_sync()
                    for write in (
                        lambda: other.request(b"plain"),
                        lambda: other.request(b"read", read_only=True),
                        lambda: other.send(b"urgent", urgent=True),
                        lambda: other.send_now(b"now"),
                        lambda: first.send_now(b"now"),
                        lambda: exchange(other),
                    ):
                        try:
                            await write()
                        except Halted:
                            print("halted", flush=True)
                    tried_all.set()
                print("ended", flush=True)

        tried_all = trio.Event()
        trio.run(main)
    """
    child = bench.start(program)
    bench.hears("!ON")
    child.terminate()
    assert bench.status() == -SIGTERM
    assert (bench.heard, bench.output.split()) == (["!ON", "OFF"], ["halted"] * 7)


@pytest.mark.parametrize("relay", ["heater(None)", 'heater(lambda d: d.send(b"!RELAY OFF"))'])
def test_on_close_may_use_another_device_whose_own_has_run(bench, relay):
    program = f"""
        async def main():
            async def off(_):
                await trio.sleep(0.1)
                await relay.request(b"OFF", urgent=True)

            async with {relay} as relay, heater(off) as device:
                await work(device)
        trio.run(main)
    """
    child = bench.start(HEATS_ONCE, program)
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard[-1]) == (-SIGTERM, "OFF")
    assert bench.errors == ""


def test_a_login_that_is_under_way_is_finished_first(bench):
    opening = 'opening = lambda: heater(on_connect=says(b"HOLD", b"password"))'
    child = bench.start(opening, HEATS_ONCE, KINDS["trio"])
    bench.hears("HOLD")
    child.terminate()
    time.sleep(0.1)
    bench.release()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["HOLD", "password", "OFF"])


def test_a_signal_during_the_ordinary_close_lets_that_finish(bench):
    program = """
        async def main():
            async with heater(), heater(says(b"HOLD", b"INNER OFF")):
                pass
        trio.run(main)
    """
    child = bench.start(program)
    bench.hears("HOLD")
    child.terminate()
    bench.hears("OFF")
    bench.release()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["HOLD", "OFF", "INNER OFF"])


def test_a_failure_is_logged_and_the_recording_is_whole(bench, tmp_path):
    opening = f"""
        on_close = [lambda _: 1 / 0, says(b"OFF")]
        opening = lambda: heater(on_close, name="bath", record={str(tmp_path / "r")!r})
    """
    child = bench.start(opening, HEATS_ONCE, KINDS["trio"])
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON", "OFF"])
    assert bench.errors.startswith("bath: on_close failed, so the device may not be safe")
    assert "OFF" in (tmp_path / "r").read_text()


@pytest.mark.long
def test_the_process_waits_for_a_list_that_takes_longer_than_close_within(bench):
    opening = """
        on_close = [lambda _: trio.sleep_forever()] * 10 + [says(b"OFF")]
        opening = lambda: heater(on_close, close_within=0.5)
    """
    child = bench.start(opening, HEATS_ONCE, KINDS["trio"])
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON", "OFF"])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["trio", "blocking", "at exit"])
def test_the_process_ends_though_the_loop_is_blocked(bench, kind):
    blocks = """
        from functools import partial
        heater = partial(heater, close_within=0.1)  # So the process has 3.1 s.

        async def work(device):
            await device.request(b"ON")
            print(flush=True)
            time.sleep(600)
        opening = heater
    """
    child = bench.start(blocks, KINDS.get(kind, "ProcessorThread().enter(heater(work))"))
    child.stdout.readline()
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON"])


# Whose signal it is


def test_under_nohup_a_hang_up_is_ignored(bench):
    child = bench.start(HEATS, KINDS["trio"], through=["nohup"])
    bench.hears("ON")
    child.send_signal(SIGHUP)
    bench.heard.clear()
    time.sleep(0.05)
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard[-1]) == (-SIGTERM, "OFF")


def mine(*_):
    pass


@pytest.fixture
def handlers():
    """Gives those of SIGTERM and SIGHUP, which start as the defaults."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (SIGTERM, SIGHUP)}
    names = {signal.SIG_DFL: "default", mine: "mine"}
    yield lambda: [names.get(signal.getsignal(number), "taken") for number in before]
    for number, handler in before.items():
        signal.signal(number, handler)


def quiet(on_close=mine):
    return fake_device(FakeDevice(lambda _: None, LINES), gap=0, on_close=on_close)


async def test_the_signals_are_taken_only_while_a_device_with_on_close_is_open(handlers):
    async with quiet(None):
        assert handlers() == ["default", "default"]
        async with quiet():
            async with quiet():
                pass
            assert handlers() == ["taken", "taken"]
        assert handlers() == ["default", "default"]


async def test_a_handler_of_the_programs_own_is_neither_taken_nor_reset(handlers):
    signal.signal(SIGTERM, mine)
    async with quiet():
        assert handlers() == ["mine", "taken"]
        signal.signal(SIGHUP, mine)
    assert handlers() == ["mine", "mine"]


async def test_a_signal_that_the_program_has_let_go_of_is_taken_for_the_next_device(handlers):
    signal.signal(SIGTERM, mine)
    async with quiet():
        signal.signal(SIGTERM, signal.SIG_DFL)
        async with quiet():
            assert handlers() == ["taken", "taken"]


def test_a_processor_thread_has_them_for_as_long_as_it_lives(handlers):
    with ProcessorThread() as thread:
        assert handlers() == ["taken", "taken"]
        with thread.open(quiet()):
            pass
        assert handlers() == ["taken", "taken"]
    assert handlers() == ["default", "default"]


@pytest.mark.real_time
async def test_trio_on_another_thread_does_without(handlers):
    async def main():
        async with quiet():
            return handlers()

    assert await trio.to_thread.run_sync(trio.run, main) == ["default", "default"]


def test_with_no_device_left_a_signal_that_was_not_yet_given_back_kills_at_once(bench):
    program = """
        block = ProcessorThread().open(heater())
        block.__enter__()
        closer = threading.Thread(target=block.__exit__, args=[None] * 3)
        closer.start()
        closer.join()
        signal.raise_signal(signal.SIGTERM)
        print("alive", flush=True)
    """
    bench.start(program)
    assert (bench.status(), bench.output, bench.heard) == (-SIGTERM, "", ["OFF"])


# Forking


@pytest.mark.parametrize("kind", ["trio", "blocking"])
def test_multiprocessing_terminates_a_forked_child_at_once_and_that_writes_nothing(bench, kind):
    work = f"""
        import multiprocessing
        async def work(device):
            for _ in range({10 * len(RUNS)}):
                process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                process.start()
                process.terminate()
                process.join()
                assert process.exitcode == -signal.SIGTERM
            await device.request(b"ON")
            await trio.sleep_forever()
        opening = heater
    """
    child = bench.start(work, KINDS[kind])
    bench.hears("ON")
    child.terminate()
    assert (bench.status(), bench.heard) == (-SIGTERM, ["ON", "OFF"])


def test_a_forked_child_leaves_its_parents_blocks_and_writes_nothing(bench):
    program = """
        with ProcessorThread() as thread, thread.open(heater()) as device:
            if os.fork() == 0:
                signal.alarm(60)  # If it hangs, nobody else would end it.
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            thread.call(device.request, b"ON")
    """
    bench.start(program)
    assert (bench.status(), bench.heard) == (0, ["ON", "OFF"])
