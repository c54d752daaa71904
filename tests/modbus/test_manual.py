"""The programs of docs/modbus.md do what the page says."""

import re

import pytest
import trio

from tests.helpers import ROOT
from tests.modbus.units import Units

PAGE = (ROOT / "docs/modbus.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S))


def names_in(language):
    exec(BLOCKS[language], names := {"__name__": "manual"})
    return names


async def test_the_meters_are_logged_and_the_pump_ends_off(capsys, caplog):
    units = Units("rtu", alive=[1, 3, 4])
    for meter in (1, 3):
        units.registers[meter].update(enumerate([0x4366, 0, 0x3FC0, 0]))
    with trio.move_on_after(9):
        await names_in("python")["main"](units.port(9600))
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(BLOCKS["text"].splitlines() * 2)
    assert [body[4] for body in units.asked if body[1] == 5] == [0xFF, 0]


async def test_the_map_is_read():
    pytest.importorskip("modbus_connection", reason="needs Python 3.12")
    async with (units := Units("tcp")).open() as bus:
        units.registers[1][0] = 2300
        assert await names_in("python3")["read_the_meter"](bus) == (230, 0x0001_0002)
