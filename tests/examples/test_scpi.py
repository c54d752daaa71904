import csv
import itertools
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import trio
from hypothesis import strategies as st

from scpi import sweep
from simulators.julabo import StrictJulabo
from simulators.source_meter import SourceMeter
from tests.examples.helpers import output_of
from tests.helpers import ROOT, python
from trio_commands import CommandError, Halted
from trio_commands.testing import Deaf, explore, faults


class Lab:
    def __init__(self, path):
        self.path, self.meter, self.bath = path, SourceMeter(), StrictJulabo()

    async def sweep(self, temperatures=(24,)):
        wires = self.meter.wire.connect, self.bath.wire.connect
        await sweep(*wires, self.path, temperatures, [1, 2, 3])

    @property
    def is_off(self):
        return (self.meter.settings["OUTP"], self.bath.values[b"MODE_05"]) == ("OFF", b"0")


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "sweep.csv")


def test_the_demo(tmp_path):
    path = tmp_path / "sweep.csv"
    assert "100%" in output_of("scpi.py", path)
    assert [round(float(celsius)) for celsius in column(path, "celsius")] == [25] * 3 + [27] * 3
    assert column(path, "amps") == ["0.0005", "0.001", "0.0015"] * 2
    for time in column(path, "time"):
        assert abs(datetime.now(UTC) - datetime.fromisoformat(time)) < timedelta(minutes=5)


@pytest.mark.long
def test_it_passes_mypy_strict():
    result = python("-m", "mypy", "--strict", "examples/scpi.py", cwd=ROOT)
    assert result.returncode == 0, result.stdout


async def test_earlier_results_are_not_overwritten(lab):
    lab.path.write_text("precious")
    with pytest.raises(FileExistsError):
        await lab.sweep()
    assert (lab.path.read_text(), lab.meter.wire.received) == ("precious", [])


async def test_a_bath_that_never_gets_there_ends_the_sweep(lab):
    with pytest.raises(trio.TooSlowError):
        await lab.sweep(temperatures=[24, 90])
    assert lab.is_off and len(column(lab.path, "amps")) == 3


async def test_a_restart_ends_the_sweep_and_no_wrong_row_is_logged(lab, nursery, caplog):
    async def restart_after_a_row():
        while not (lab.path.exists() and column(lab.path, "amps")):
            await trio.sleep(0.01)
        lab.meter.restart()

    nursery.start_soon(restart_after_a_row)
    with pytest.raises(Halted, match="lost its settings"):
        await lab.sweep()
    assert lab.is_off and column(lab.path, "amps") == ["0.001"]


async def test_a_command_to_switch_off_that_is_lost_is_sent_again(lab):
    lab.meter.wire.inject(Deaf(), when=b"OUTP OFF".__eq__)
    lab.meter.wire.inject(Deaf(), when=b"OUTP OFF".__eq__)
    with pytest.raises(CommandError, match="still on"):
        await lab.sweep()
    assert lab.is_off


def test_both_end_off_and_each_row_is_right_whatever_happens(tmp_path, caplog):
    numbers = itertools.count()

    async def scenario(trial):
        lab = Lab(tmp_path / f"{next(numbers)}.csv")
        trial.inject_faults(lab.meter.wire)
        trial.inject_faults(lab.bath.wire, faults(max_seconds=1.9) | st.just(Deaf()))
        with trial.cancellable(), suppress(CommandError, ExceptionGroup):
            await lab.sweep()
        assert lab.is_off
        amps = column(lab.path, "amps")
        assert amps == ["0.001", "0.002", "0.003"][: len(amps)]

    explore(scenario, runs=60, seed=0)
