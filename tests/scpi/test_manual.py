"""The two sweeps of `docs/scpi.md`, through power cuts."""

import re

import pytest
import trio

from simulators.source_meter import SourceMeter
from tests.helpers import ROOT
from trio_commands.scpi import open_instrument

ROWS = ["1,0.001", "2,0.002", "3,0.003"]


@pytest.fixture
def manual():
    names = {"trio": trio, "open_instrument": open_instrument}
    page = (ROOT / "docs" / "scpi.md").read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "async def sweep" in code:
            exec(code, names)
    return names


async def cut_the_power(meter, seconds):
    meter.restart()
    meter.wire.power_off()
    await trio.sleep(seconds)
    meter.wire.power_on()


@pytest.mark.parametrize("seconds", [0, 120])
@pytest.mark.parametrize("step", range(1, 9))
async def test_the_sweep_repeats_a_point_after_a_restart_at_any_step(
    step, seconds, manual, tmp_path, nursery, capsys, caplog
):
    def cut_at_that_step(message):
        if message != b"*IDN?" and next(steps) == step:
            nursery.start_soon(cut_the_power, meter, seconds)

    meter, path, steps = SourceMeter(), tmp_path / "sweep.csv", iter(range(1, 1000))
    meter.wire.inject(None, when=cut_at_that_step)
    await manual["sweep"](meter.wire.connect, path, [1, 2, 3])
    assert "will be measured again" in capsys.readouterr().out
    assert (path.read_text().splitlines(), meter.settings["OUTP"]) == (ROWS, "OFF")


async def test_the_sweep_resumes_after_its_last_row(manual, tmp_path):
    path = tmp_path / "sweep.csv"
    await manual["sweep"](SourceMeter().wire.connect, path, [1, 2])
    await manual["sweep"]((meter := SourceMeter()).wire.connect, path, [1, 2, 3])
    assert (path.read_text().splitlines(), meter.wire.received.count(b"MEAS:CURR?")) == (ROWS, 1)


async def test_on_connect_restores_the_point(manual, nursery, capsys, caplog):
    async def cut_at_the_second_point():
        await trio.sleep(70)
        await cut_the_power(meter, 5)

    meter = SourceMeter()
    nursery.start_soon(cut_at_the_second_point)
    await manual["sweep_with_on_connect"](meter.wire.connect, [1, 2, 3])
    assert capsys.readouterr().out == "1 [0.001]\n2 [0.002]\n3 [0.003]\n"
    assert "on_connect has run again" in caplog.text
