import re

import pytest

from tests.examples.helpers import EXAMPLES
from tests.helpers import ROOT, python

DRIVERS = ["bath", "gcode", "modbus", "modbus_rtu", "modem", "uds"]


@pytest.mark.long
def test_they_pass_mypy_strict():
    result = python("-m", "mypy", "--strict", *(f"examples/{d}.py" for d in DRIVERS), cwd=ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("driver", DRIVERS)
def test_one_can_be_copied_alone_and_uses_only_public_names(driver):
    source = (EXAMPLES / f"{driver}.py").read_text("utf-8")
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, flags=re.M))
    assert not imported & {"simulators", *DRIVERS}
    assert not re.findall(r"(?<!self)\._[a-z]\w*", source)
