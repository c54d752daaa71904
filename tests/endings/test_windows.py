"""The console's events on Windows. Each program delivers its own, as a console would."""

import os

import pytest

from tests.endings.bench import KINDS, long

pytestmark = [pytest.mark.skipif(os.name != "nt", reason="needs Windows"), long]
CTRL_C, CTRL_BREAK, CLOSED = range(3)
CONSOLE = """
    import ctypes
    def console():
        kernel, pointer = ctypes.windll.kernel32, ctypes.c_void_p
        kernel.CreateThread.restype = pointer
        kernel.SetConsoleCtrlHandler(None, False)  # Ctrl-C may start as ignored.
        event, routine = int(os.read(0, 1)), ctypes.windll.kernelbase.CtrlRoutine
        handlers = kernel.CreateThread(None, 0, routine, pointer(event), 0, None)
        kernel.WaitForSingleObject(pointer(handlers), 5000)
        if event == 2:
            kernel.TerminateProcess(pointer(-1), 0xC000013A)
    def start_console():
        threading.Thread(target=console, daemon=True).start()
"""
HEATS = """
    opening = heater
    async def work(device):
        log.write("a row")
        start_console()
        while True:
            await device.request(b"ON")
"""


def deliver(bench, event):
    bench.hears("ON")
    print(event, file=bench.child.stdin, flush=True)


@pytest.mark.parametrize("event", [CTRL_BREAK, CLOSED])
@pytest.mark.parametrize("kind", ["trio", "blocking", "asyncio"])
def test_the_program_switches_off_and_keeps_its_rows(bench, tmp_path, kind, event):
    bench.start(CONSOLE, f"log = open({str(tmp_path / 'log')!r}, 'w')", HEATS, KINDS[kind])
    deliver(bench, event)
    assert (bench.status(), bench.heard[-1]) == (149, "OFF")
    assert bench.errors == "" or "wakeup fd" in bench.errors  # Python's own, seen under Wine.
    assert (tmp_path / "log").read_text() == "a row"


@pytest.mark.parametrize("event", [CTRL_BREAK, CLOSED])
def test_a_main_thread_that_sleeps_delays_no_on_close_and_loses_no_row(bench, tmp_path, event):
    program = f"""
        (log := open({str(tmp_path / "log")!r}, "w")).write("a row")
        thread = ProcessorThread()
        thread.call(thread.enter(heater()).request, b"ON")
        start_console()
        time.sleep(600)
    """
    bench.start(CONSOLE, program)
    deliver(bench, event)
    assert bench.status() != 0
    assert (bench.heard, (tmp_path / "log").read_text()) == (["ON", "OFF"], "a row")


def test_ctrl_c_ends_the_wait_for_a_result_at_once(bench):
    program = """
        with ProcessorThread(watchdog=600) as thread:
            thread.call(thread.enter(heater()).request, b"ON")
            future = thread.submit(trio.sleep, 500)
            threading.Timer(0.5, start_console).start()
            try:
                future.result()
            except KeyboardInterrupt:
                print(future.done())
                thread.call(thread.processor.cancel_all)
    """
    bench.start(CONSOLE, program)
    deliver(bench, CTRL_C)
    assert (bench.status(), bench.output, bench.heard) == (0, "False\n", ["ON", "OFF"])
