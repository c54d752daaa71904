"""`last_will`, in real processes. A will holds its program's stderr, so `status()` waits for it."""

import atexit
import errno
import faulthandler
import io
import math
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pytest
import trio

from tests.endings.bench import PATIENT, long, posix_only, until
from tests.helpers import ROOT
from trio_commands import ProcessorThread, _will, last_will
from trio_commands.devices import TCP, Serial

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux")

# The program says OFF, and its will says SAFE.
WILL = """
    from trio_commands import last_will
    async def make_safe(word=b"SAFE"):
        async with heater(says(word)):
            pass
"""
HEATS_UNTIL_TOLD = """
    async def main():
        async with heater() as device:
            await device.request(b"ON")
            exec(input())
    with last_will(make_safe):
        trio.run(main)
"""
DEATHS = {
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", -9),
    "a segfault": (
        "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        "ctypes.string_at(0)",
        -11,
    ),
    "os._exit": ("os._exit(0)", 0),
}
EACH_DEATH = ["SIGKILL", *(pytest.param(death, marks=long) for death in ("a segfault", "os._exit"))]


def tell(child, line):
    print(line, file=child.stdin, flush=True)


@pytest.fixture
def note(tmp_path):
    """A file for a will to write."""
    return tmp_path / "note"


def execute(will):
    with pytest.raises(ZeroDivisionError), will:
        raise ZeroDivisionError


# Deaths


@posix_only
@pytest.mark.parametrize("death", EACH_DEATH)
def test_a_death_switches_the_output_off(bench, death):
    dying, status = DEATHS[death]
    tell(bench.start(WILL, HEATS_UNTIL_TOLD), dying)
    assert (bench.status(), bench.errors, bench.heard) == (status, "", ["ON", "SAFE"])


ON_A_PTY = """
    from trio_commands import last_will
    from trio_commands.devices import Serial
    async def switch(port, word, then=""):
        async with open_device(port, Delimited(b"\\n"), watchdog=60) as device:
            await device.send(word)
            exec(then)
    def make_safe(port):
        if os.geteuid() == 0 and not AS_ROOT:
            trio.run(trio.to_thread.run_sync, int)  # Import all, while we may still read it.
            os.chmod(str(port), 0o666)
            os.setuid(65534)
        trio.run(switch, port, b"SAFE")
    port = Serial(PATH, baudrate=9600, exclusive=EXCLUSIVE)
    with last_will(make_safe, port):
        trio.run(switch, port, b"ON", DYING)
"""


def heard_on_a_pty(bench, death, *, exclusive, as_root=False):
    dying, status = DEATHS[death]
    wire, port = os.openpty()
    with open(wire, "rb", buffering=0) as device, open(port, "rb"):
        given = os.ttyname(port), exclusive, as_root, dying
        bench.start(f"PATH, EXCLUSIVE, AS_ROOT, DYING = {given}", ON_A_PTY)
        assert bench.status() == status
        os.set_blocking(wire, False)
        return device.read().split()


@linux_only
@pytest.mark.parametrize("death", EACH_DEATH)
def test_a_death_switches_the_output_off_through_a_serial_port(bench, death):
    assert heard_on_a_pty(bench, death, exclusive=False) == [b"ON", b"SAFE"]


@long
@linux_only
def test_a_pty_stays_locked_and_the_will_says_so(bench):
    """`TIOCEXCL` lasts until a terminal's last close, and a pty's other end is still open."""
    assert heard_on_a_pty(bench, "SIGKILL", exclusive=True) == [b"ON"]
    assert f"[Errno {errno.EBUSY}]" in bench.errors.split("try 3 of 3 failed")[1]


@long
@linux_only
def test_a_ports_other_lock_ends_with_the_program(bench):
    """Root ignores `TIOCEXCL`, so it finds a pty as anybody would find a real port."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    assert heard_on_a_pty(bench, "SIGKILL", exclusive=True, as_root=True) == [b"ON", b"SAFE"]


@posix_only
@long
def test_the_manuals_program_switches_off_after_sigkill(tmp_path):
    def serve(until_it_hears):
        connection, _ = server.accept()
        connection.settimeout(PATIENT)
        with connection, connection.makefile("rwb", buffering=0) as wire:
            for line in wire:
                heard.extend(re.findall(r"OUTP \w+", line.decode()))
                if b"?" in line:
                    wire.write(b"ACME,PSU,1,1\n" if b"*IDN?" in line else b"1\n")
                if until_it_hears in line:
                    program.kill()
                    break

    [code] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/last-will.md").read_text("utf-8"), re.S
    )
    heard = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENT)
        command = [sys.executable, "-c", code, *map(str, server.getsockname())]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as program:
            serve(until_it_hears=b"MEAS")
            serve(until_it_hears=b"the end of the connection")
            assert program.communicate(timeout=PATIENT)[1] == b""
    assert heard == ["OUTP ON", "OUTP OFF"]


@posix_only
@long
def test_a_notebooks_will_outlives_its_kernel(bench, notebook):
    """Jupyter's forced shutdown sends SIGKILL to the kernel's whole process group."""
    kernel = notebook(
        bench.prelude + dedent(WILL),
        "will = last_will(make_safe)",
        "thread = ProcessorThread()\nbath = thread.enter(heater())",
        "await thread.acall(bath.request, b'ON')",
    )
    kernel.shutdown_kernel(now=True)
    until(lambda: bench.heard == ["ON", "SAFE"])


# The block, and revoking


def test_leaving_the_block_normally_ends_the_process_without_a_call(note):
    with last_will(note.write_text, "called") as will:
        pass
    will.revoke()
    execute(will)
    assert not note.exists()


@long
def test_an_exception_calls_the_function_and_waits_for_it(note):
    async def slowly():
        await trio.sleep(0.3)
        note.write_text("called")

    execute(last_will(lambda: slowly(), watchdog=math.inf))
    assert note.read_text() == "called"


@posix_only
@long
@pytest.mark.parametrize(
    ("program", "heard"),
    [
        ("last_will(make_safe).revoke()", []),
        ("with last_will(make_safe): sys.exit(0)", ["SAFE"]),
        ("will = last_will(make_safe)", ["SAFE"]),
        ("last_will(make_safe, b'A'); last_will(make_safe, b'B').revoke()", ["A"]),
        (
            "last_will(make_safe); import gc; gc.collect(); time.sleep(0.5)\n"
            "trio.run(make_safe, b'ALIVE')",
            ["ALIVE", "SAFE"],
        ),
    ],
)
def test_only_a_revoked_will_does_not_run_at_a_normal_end(bench, program, heard):
    bench.start(WILL, program)
    assert (bench.status(), bench.errors, bench.heard) == (0, "", heard)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports some code as `lab_rig`, from a folder that only this process's `sys.path` has."""

    def load(code):
        (tmp_path / "lab_rig.py").write_text(dedent(code))
        monkeypatch.syspath_prepend(tmp_path)
        return __import__("lab_rig")

    yield load
    sys.modules.pop("lab_rig", None)


@long
def test_revoking_runs_no_exit_function_and_waits_for_no_thread(module, note):
    rig = module(f"""
        import atexit, pathlib, sys, threading
        if "pytest" not in sys.modules:
            atexit.register(pathlib.Path({str(note)!r}).touch)
            threading.Timer({PATIENT}, pathlib.Path({str(note)!r}).touch).start()
        def off(): pass
    """)
    last_will(rig.off).revoke()
    assert not note.exists()


@long
def test_ctrl_c_while_arming_leaves_no_will(note, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_will, "_wait_until_armed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        last_will(note.write_text, "called")
    assert (note.exists(), _will._pipes) == (False, {})


# What is copied, and what is refused


@posix_only
@long
def test_arguments_and_the_scripts_globals_are_copied_at_the_call(bench):
    program = """
        words, more = [b"A"], [b"B"]
        sys.argv.append("C")
        last_will(lambda words: make_safe(b"".join(words + more) + sys.argv[1].encode()), words)
        words[0] = more[0] = b"changed"
    """
    bench.start(WILL, program)
    assert (bench.status(), bench.heard) == (0, ["ABC"])


@long
def test_another_module_is_imported_afresh_and_may_print(module, note):
    rig = module("""
        print("hello", end="")
        ADDRESS = "fresh"
        def off(note, ballast): note.write_text(f"{ADDRESS} {len(ballast)}")
    """)
    rig.ADDRESS = "changed"
    execute(last_will(rig.off, note, bytes(1_000_000)))
    assert note.read_text() == "fresh 1000000"


@long
def test_addresses_can_be_arguments(note):
    addresses = TCP("127.0.0.1", 5025), Serial("nowhere", baudrate=9600)
    execute(last_will(lambda *copies: note.write_text(repr(copies)), *addresses))
    assert note.read_text() == repr(addresses)


@long
def test_a_function_that_cannot_be_loaded_is_refused(module, tmp_path):
    rig = module("def off(): pass")
    (tmp_path / "lab_rig.py").write_text("raise SystemExit('the dongle is in use')")
    with pytest.raises(RuntimeError, match=r"(?s)could not be loaded.*the dongle is in use"):
        last_will(rig.off)
    assert _will._pipes == {}


@long
def test_a_module_that_arms_a_will_as_it_is_imported_is_refused(module):
    code = """
        import os, trio_commands
        def off(): pass
        os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "x"
        try:
            assert len(os.environ["DEPTH"]) < 3  # So that a fault cannot run away.
            trio_commands.last_will(off)
        finally:
            del os.environ["DEPTH"]
    """
    with pytest.raises(RuntimeError, match="calls last_will when imported"):
        module(code)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (["OUTP OFF"], {}, TypeError, "fn must be a function"),
        ([lambda address: None], {}, TypeError, "missing a required argument: 'address'"),
        ([lambda: None, 1], {}, TypeError, "too many positional arguments"),
        ([max, threading.Lock()], {}, TypeError, r"cannot be pickled \(.*lock.*an address"),
        ([lambda: (yield)], {}, TypeError, "has a yield"),
        ([contextmanager(lambda: (yield))], {}, TypeError, "has a yield"),
        ([print], {"watchdog": -1}, ValueError, "watchdog must be"),
        ([print], {"watchdog": None}, TypeError, "watchdog must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        last_will(*arguments, **options)


async def test_it_is_refused_inside_trio():
    with pytest.raises(RuntimeError, match=r"outside trio\.run"):
        last_will(print)


def test_it_is_refused_on_a_processor_thread():
    with ProcessorThread() as thread, pytest.raises(RuntimeError, match="every ProcessorThread"):
        thread.call(last_will, print)


def test_it_is_refused_in_a_frozen_program(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(RuntimeError, match="frozen"):
        last_will(print)


def test_a_missing_cloudpickle_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ImportError, match=r"trio-commands\[will\]"):
        last_will(print)


@posix_only
@long
def test_importing_the_package_does_not_import_cloudpickle(bench):
    bench.start("print('cloudpickle' in sys.modules)")
    assert (bench.status(), bench.output) == (0, "False\n")


# The other process


@pytest.fixture
def spied(module, tmp_path):
    """A function that writes a note, and a way to get the id of the process that has loaded it."""
    rig = module("""
        import os, pathlib
        pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
        def off(note): note.write_text("called")
    """)
    return SimpleNamespace(off=rig.off, pid=lambda: int((tmp_path / "pid").read_text()))


@linux_only
@long
def test_the_process_is_apart_and_ignores_signals(spied, note):
    will = last_will(spied.off, note)
    ancestor = spied.pid()
    while ancestor > 1:
        assert ancestor != os.getpid()
        ancestor = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{ancestor}/status").read_text())[1])
    assert os.getsid(spied.pid()) != os.getsid(0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.kill(spied.pid(), number)
    execute(will)
    assert note.read_text() == "called"


@posix_only
@long
def test_a_debugger_does_not_follow_into_the_process(bench):
    pytest.importorskip("debugpy")
    program = """
        import debugpy
        debugpy.listen(("127.0.0.1", 0))
        last_will(lambda: make_safe(b"DEBUGGED" if "pydevd" in sys.modules else b"SAFE"))
    """
    bench.start(WILL, program)
    assert (bench.status(), bench.heard) == (0, ["SAFE"])


@posix_only
@long
def test_a_block_warns_if_the_process_has_been_killed(spied, note, caplog):
    import select

    will = last_will(spied.off, note)
    os.kill(spied.pid(), signal.SIGKILL)
    orders = select.poll()
    orders.register(_will._pipes[will][0], select.POLLERR)
    assert orders.poll(PATIENT * 1000)
    execute(will)
    assert caplog.messages == ["the will was not run, because its process had been killed"]


@posix_only
@long
def test_the_process_holds_no_port_and_no_stdout(bench):
    program = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        server.set_inheritable(True)
        last_will(make_safe)
        address = server.getsockname()
        server.close()
        socket.create_server(address).close()
        os.close(1)
        sys.stdin.read()
    """
    child = bench.start(WILL, program)
    assert (child.stdout.read(), child.poll()) == ("", None)
    assert (bench.status(), bench.errors) == (0, "")


@posix_only
@long
@pytest.mark.parametrize("in_the_child", ["pass", "sys.exit()", "will.revoke()", "os._exit(0)"])
def test_a_forked_child_neither_triggers_nor_revokes_the_will(bench, in_the_child):
    program = f"""
        with last_will(make_safe) as will:
            if child := os.fork():
                os.waitpid(child, 0)
                time.sleep(0.3)
                trio.run(make_safe, b"ALIVE")
                os._exit(0)
            {in_the_child}
    """
    bench.start(WILL, program)
    assert (bench.status(), bench.errors, bench.heard) == (0, "", ["ALIVE", "SAFE"])


@posix_only
@long
def test_a_forked_child_does_not_delay_the_will(bench):
    bench.start(WILL, "last_will(make_safe)\nif not os.fork(): sys.stdin.read()\nos._exit(0)")
    until(lambda: bench.heard == ["SAFE"])
    assert bench.status() == 0


@posix_only
@long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_worker_can_have_a_will(bench, tmp_path, method):
    program = f"""
        import multiprocessing
        def work():
            last_will(make_safe)
            os.kill(os.getpid(), signal.SIGKILL)
        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=work).start()
    """
    bench.start(WILL, program, file=tmp_path / "script.py")
    assert (bench.status(), bench.errors, bench.heard) == (0, "", ["SAFE"])


# Failures and output


@long
def test_prints_and_failures_go_to_stderr(capfd):
    def fail():
        print("trying")
        raise OSError("no route")

    began = time.monotonic()
    execute(last_will(fail))
    assert time.monotonic() - began > 2
    output, errors = capfd.readouterr()
    assert (output, errors.count("trying"), errors.count("Traceback")) == ("", 3, 1)
    assert errors.strip().endswith("OSError: no route")


def stuck_functions():
    """They are local, so that they are copied, and the other process need not import pytest."""

    def blocks():
        time.sleep(600)

    async def waits():
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()

    def holds_the_gil():
        re.match("(a+)+b", "a" * 100)

    return blocks, waits, holds_the_gil


@long
@pytest.mark.parametrize("fn", stuck_functions())
def test_a_stuck_function_is_shown_and_ended(fn, capfd):
    execute(last_will(fn, watchdog=0.2))
    assert f" in {fn.__name__}" in capfd.readouterr().err


CHATTY = """
    import subprocess
    def chatty():
        for _ in range(COUNT):
            print("\\udc80" + "x" * 999)
        print("x", file=sys.stderr)
        os.write(2, b"x")
        subprocess.run(["echo"], check=True)
        return make_safe()
"""


@posix_only
@long
@pytest.mark.parametrize("closed", [(2,), (1, 2), (0, 1, 2)])
def test_printing_does_not_fail_when_the_programs_streams_are_closed(bench, closed):
    program = f"""
        COUNT = 1000
        for descriptor in {closed}:
            os.close(descriptor)
        last_will(chatty)
        for descriptor in {closed}:
            os.write(descriptor, b"r")  # It would revoke the will, if its pipe had this number.
    """
    bench.start(WILL, CHATTY, program)
    assert bench.status() == 0
    until(lambda: bench.heard == ["SAFE"])


@posix_only
@long
def test_printing_does_not_fail_when_the_reader_of_stderr_has_gone(bench):
    child = bench.start(WILL, CHATTY, "COUNT = 1000; last_will(chatty); input()")
    child.stderr.close()
    tell(child, "")
    until(lambda: bench.heard == ["SAFE"])


@posix_only
@long
def test_printing_does_not_block_when_nobody_reads_stderr(bench):
    program = """
        COUNT = 10
        last_will(chatty)
        os.set_blocking(2, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(2, bytes(4096))
        os.set_blocking(2, True)
    """
    bench.start(WILL, CHATTY, program)
    until(lambda: bench.heard == ["SAFE"])


# The other process's code, in this one


class Exited(BaseException):
    pass


@pytest.fixture
def attend(monkeypatch, capfd):
    """Runs `attend`, but only notes what it would do to the whole process."""

    def run(pickled, order, watchdog=60):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(order)))
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "_exit", leave)
                patch.setattr(time, "sleep", seen.pauses.append)
                patch.setattr(signal, "signal", seen.signals.__setitem__)
                patch.setattr(atexit, "register", lambda *call: at_exit.append(call))
                patch.setattr(faulthandler, "dump_traceback_later", limit)
                _will.attend(pickled, watchdog)
        except Exited as exited:
            [seen.status] = exited.args
        finally:
            for fn, *args in reversed(at_exit):
                fn(*args)
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)
        seen.replies, seen.errors = capfd.readouterr()
        return seen

    def leave(status):
        raise Exited(status)

    def limit(seconds, *, file, exit):
        seen.limit = seconds

    seen, at_exit = SimpleNamespace(pauses=[], signals={}, status=None), []
    return run


def pickled(fn, *args):
    return pickle.dumps((fn, args))


@pytest.mark.parametrize("order", [b"", _will.EXECUTE])
def test_attending_calls_the_function_once_and_relays_its_output(attend, order):
    seen = attend(pickled(os.write, 1, b"called"), order)
    assert (seen.replies, seen.errors, seen.pauses, seen.limit) == ("<armed>", "called", [], 61)
    assert seen.signals[signal.SIGINT] == seen.signals[signal.SIGTERM] == signal.SIG_IGN


def test_attending_ends_at_once_when_revoked(attend):
    seen = attend(pickled(os.write, 1, b"called"), _will.REVOKE)
    assert (seen.replies, seen.errors, seen.status) == ("<armed>", "", 0)


def test_attending_is_not_armed_by_a_bad_pickle(attend):
    seen = attend(b"nonsense", b"")
    assert (seen.replies, seen.status) == ("", 1)
    assert "UnpicklingError" in seen.errors


def test_attending_tries_three_times_a_second_apart(attend):
    seen = attend(pickled(sys.exit, "no route"), b"")
    assert (seen.pauses, seen.errors.count("Traceback")) == ([1, 1], 1)
    assert seen.errors.splitlines()[:3] == [
        "last_will: try 1 of 3 failed: SystemExit('no route')",
        "last_will: try 2 of 3 failed: SystemExit('no route')",
        "last_will: try 3 of 3 failed: Traceback (most recent call last):",
    ]


def test_attending_stops_trying_after_a_success(attend, tmp_path):
    def fails_once():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError("busy")

    seen = attend(_will._copy(fails_once, ()), b"")
    assert (seen.pauses, seen.errors) == ([1], "last_will: try 1 of 3 failed: OSError('busy')\n")


def test_attending_shows_where_an_async_function_waits(attend):
    seen = attend(pickled(trio.sleep, 0.1), b"", watchdog=0)
    assert re.match(r"(?s)last_will: stuck at\n.* in sleep\n", seen.errors)


def test_no_will_is_armed_inside_a_wills_process(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", [sys.executable, "-c", _will.START])
    with pytest.raises(RuntimeError, match="calls last_will when imported"):
        last_will(print)


@posix_only
def test_a_closed_stream_is_plugged():
    saved = os.dup(0)
    try:
        os.close(0)
        _will._plug_closed_streams()
        assert os.path.samestat(os.fstat(0), os.stat(os.devnull))
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def test_what_a_forked_child_does_closes_its_pipes(monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr(_will, "_pipes", {"a will": (writer, os.dup(writer))})
    _will._disinherit()
    with open(reader, "rb") as pipe:
        assert (pipe.read(), _will._pipes) == (b"", {})
