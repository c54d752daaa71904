import pytest

from tests.devices.wires import needs_pty
from tests.examples.helpers import output_of


def test_the_tcp_demo_survives_a_late_reply_and_draws_it(tmp_path):
    output = output_of("modbus.py", page := tmp_path / "timeline.html")
    assert output.startswith("Register 999 takes 0.5 s")
    assert "'read 999' passed its watchdog" in output and "register 930: 930" in output
    assert all(f"register {n}: {[n] * 4}" in output for n in (908, 911, 914))
    assert "read 999" in page.read_text("utf-8")


@needs_pty
@pytest.mark.long
def test_the_rtu_demo_reads_the_units_on_both_sides_of_a_dead_one():
    _, first, missing, second = output_of("modbus_rtu.py").splitlines()
    assert (first, second) == ("unit 1: [7, 8]", "unit 2: [7, 8]") and "watchdog" in missing
