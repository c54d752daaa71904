"""The rig: on fakes in virtual time, and for real in a terminal."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st

import rig
from rig_recipe import RecipeError, heat_to, load_recipe
from simulators.julabo import StrictJulabo
from tests.examples.helpers import EXAMPLES
from tests.helpers import ROOT, python
from tests.modbus.units import MBAP
from trio_commands import CommandError
from trio_commands.chains import CommandExecutor
from trio_commands.testing import FakeDevice, TrioStateMachine, faults, initialize, invariant, rule


class Pump:
    def __init__(self):
        self.speed = b"\0\0"
        self.wire = FakeDevice(self.respond, MBAP)

    def respond(self, request):
        if request[7] == 6:
            self.speed = request[10:12]
            return request
        return request[:4] + b"\0\5" + request[6:8] + b"\2" + self.speed


def is_harmless(request):
    is_bath = request.startswith((b"IN_", b"OUT_"))
    if is_bath:
        return request.startswith(b"IN_") or request == b"OUT_MODE_05 0"
    return request[7] == 3 or request[10:12] == b"\0\0"


class RigMachine(TrioStateMachine):
    """After a halt, nothing but the safe commands and reads reaches any device."""

    @initialize()
    async def open(self):
        self.bath, self.pump = StrictJulabo(), Pump()
        self.wires, self.seen_at_halt = [self.bath.wire, self.pump.wire], None
        self.bath.values[b"PV_00"] = b"30.00"
        self.rig = await self.nursery.start(self.own_the_rig)
        self.start_the_recipe()

    async def own_the_rig(self, task_status):
        try:
            async with rig.open_rig(self.bath.wire.connect, self.pump.wire.connect) as opened:
                async with trio.open_nursery() as self.tasks:
                    task_status.started(opened)
                    await trio.sleep_forever()
        except* CommandError:  # `on_close` says so if a device is off.
            pass

    @rule()
    def start_the_recipe(self):
        self.tasks.start_soon(self.rig.follow, load_recipe(EXAMPLES / "rig.toml"))

    @rule(key=st.sampled_from("prsc"))
    def press(self, key):
        self.rig.press(key, self.tasks)
        if key == "c":
            self.seen_at_halt = None

    @rule(after=st.sampled_from([0, 0.05, 0.25, 0.3]), ticks=st.integers(0, 9))
    async def stop(self, after, ticks):
        await trio.sleep(after)
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        self.rig.press(" ", self.tasks)
        await trio.testing.wait_all_tasks_blocked()
        self.seen_at_halt = self.seen_at_halt or [len(wire.received) for wire in self.wires]

    @rule(which=st.integers(0, 1), fault=faults(max_seconds=1.5))
    def spoil(self, which, fault):
        self.wires[which].inject(fault)

    @rule(which=st.integers(0, 1), is_on=st.booleans())
    def switch(self, which, is_on):
        self.wires[which].power_on() if is_on else self.wires[which].power_off()

    @rule(seconds=st.sampled_from([0.1, 0.6, 3]))
    async def wait(self, seconds):
        await trio.sleep(seconds)

    @invariant()
    def only_safe_commands_and_reads_pass_a_halt(self):
        for wire, seen in zip(self.wires, self.seen_at_halt or (), strict=False):
            assert all(map(is_harmless, wire.received[seen:]))

    async def teardown(self):
        if getattr(self, "seen_at_halt", None):
            for wire in self.wires:
                wire.power_on()
            await trio.sleep(20)
            settings = [r for r in self.bath.wire.received if r.startswith(b"OUT_MODE")]
            assert (settings[-1], self.pump.speed) == (b"OUT_MODE_05 0", b"\0\0")
            assert self.bath.values[b"MODE_05"] == b"0"


TestRig = pytest.mark.usefixtures("caplog")(RigMachine.TestCase)
TestRig.settings = settings(stateful_step_count=20)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[step]]\npump = 1\n[[step]]\nheat = 3", "step 2: give exactly one of pump, heat_to"),
        ("[[step]]\nheat_to = 300", "step 1: heat_to takes a number from 0 to 90, not 300"),
        ('[[step]]\nhold = "long"', "step 1: hold takes a number"),
        ("[[step]]\npump = = 1", "at line 2, column 8"),
        ("[[steps]]\npump = 1", r"only \[\[step\]\] tables"),
    ],
)
def test_a_mistake_in_the_recipe_is_named_with_its_place(tmp_path, text, complaint):
    (path := tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(RecipeError, match=f"recipe.toml.*{complaint}"):
        load_recipe(path)


@pytest.mark.long
def test_it_passes_mypy_strict():
    result = python("-m", "mypy", "--strict", "examples/rig.py", cwd=ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.long
def test_an_operator_pauses_skips_and_stops_it_in_a_terminal_which_sigterm_restores():
    def expect(pattern):
        screen, deadline = "", time.monotonic() + 90
        while not re.search(pattern, screen, re.S):
            assert time.monotonic() < deadline, screen[-1500:]
            if select.select([terminal], [], [], 0.1)[0]:
                screen = screen[-4000:] + os.read(terminal, 65536).decode(errors="replace")

    termios = pytest.importorskip("termios", reason="needs a pty")
    terminal, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    command = [sys.executable, EXAMPLES / "rig.py"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as child:
        try:
            expect("CONNECTING.*waiting for the devices")
            expect(r"yes.*60\.0 %.*step 2 \(heat_to 30\)")
            os.write(terminal, b"ps")
            expect(r"paused.*step 3 \(hold 10\)")
            os.write(terminal, b" ")
            expect(r"HALTED[^\n]*heater on[^\n]*no[^\n]*\n[^\n]* 0\.0 %.*stopped")
            child.send_signal(signal.SIGTERM)
            while child.poll() is None:
                if select.select([terminal], [], [], 0.1)[0]:
                    os.read(terminal, 65536)
            assert termios.tcgetattr(theirs) == modes
        finally:
            child.terminate()
            os.close(terminal)
            os.close(theirs)
    assert child.returncode == -signal.SIGTERM


async def test_a_bath_that_is_offline_at_the_end_is_shown_and_then_switched_off(caplog):
    bath = StrictJulabo()
    bath.values[b"PV_00"] = b"30.00"
    async with rig.open_rig(bath.wire.connect, Pump().wire.connect) as opened:
        await opened.follow(CommandExecutor(partial(heat_to, 30), lambda _: bath.wire.power_off()))
        assert bath.values[b"MODE_05"] == b"1"
        assert "MAY STILL BE ON" in str(list(rig.table(opened).columns[1].cells)[-1])
        bath.wire.power_on()
        await trio.sleep(20)
        assert (bath.values[b"MODE_05"], opened.unsafe) == (b"0", {})
