import pytest
import trio

from bath import open_bath
from simulators import HOST, free_port, julabo_bath
from simulators.julabo import StrictJulabo
from tests.examples.helpers import EXAMPLES, check_answers, for_any_run_of, output_of
from tests.helpers import interrupted
from trio_commands import CommandError, CommandTimeoutError
from trio_commands.devices import TCP
from trio_commands.testing import Deaf, Drop, cancel_everywhere, faults


def test_the_demo_reaches_its_target_and_turns_the_heater_off():
    *_, reached, last = output_of("bath.py", "25").splitlines()
    assert reached.startswith("reached 2") and last == "heater is off"


def test_the_demo_turns_the_heater_off_on_ctrl_c():
    assert "heater is off" in interrupted(EXAMPLES / "bath.py", "90", after=" C")


async def test_a_bath_that_is_as_strict_as_the_manual_misses_no_command():
    julabo = StrictJulabo()
    async with open_bath(julabo.wire.connect) as bath:
        await bath.set_target(37.5)
        await bath.turn_on()
        assert (await bath.target(), await bath.is_on()) == (37.5, True)
    assert julabo.values[b"MODE_05"] == b"0"


async def test_the_heater_goes_off_after_a_lost_reply_and_a_halt(caplog):
    julabo = StrictJulabo()
    with pytest.raises(CommandTimeoutError):
        async with open_bath(julabo.wire.connect) as bath:
            await bath.turn_on()
            julabo.wire.inject(Drop())
            try:
                await bath.temperature()
            finally:
                bath.device.processor.halt()
    assert julabo.values[b"MODE_05"] == b"0"


async def test_heater_off_is_sent_again_if_it_is_lost_on_its_way():
    julabo = StrictJulabo()
    async with open_bath(julabo.wire.connect) as bath:
        await bath.turn_on()
        julabo.wire.inject(Deaf())
    assert julabo.wire.received[1:] == [b"IN_MODE_05", b"OUT_MODE_05 0", b"IN_MODE_05"]
    assert julabo.values[b"MODE_05"] == b"0"


async def test_a_bath_that_never_obeys_heater_off_is_an_error():
    julabo = StrictJulabo()
    with pytest.raises(CommandError, match="still heating"):
        async with open_bath(julabo.wire.connect) as bath:
            await bath.turn_on()
            for _ in range(3):
                julabo.wire.inject(Deaf(), when=b"OUT_MODE_05 0".__eq__)


def test_the_heater_goes_off_wherever_the_program_is_cancelled(caplog):
    baths = []

    async def scenario():
        baths.append(julabo := StrictJulabo())
        async with open_bath(julabo.wire.connect) as bath:
            await bath.turn_on()
            await bath.temperature()

    def check():
        assert all(julabo.values[b"MODE_05"] == b"0" for julabo in baths)

    cancel_everywhere(scenario, check=check)


@for_any_run_of(faults(max_seconds=1.9))
async def test_no_fault_gives_a_wrong_value(faults):
    async def is_right(number):
        return await bath.temperature() == 24 if number % 2 else await bath.target() == 20

    async with open_bath((wire := StrictJulabo().wire).connect) as bath:
        await check_answers(wire, faults, is_right)


@pytest.mark.real_time
async def test_against_lewis_on_a_port_of_our_choice():
    async with julabo_bath(port=(port := free_port())) as connect_once_up:
        await (await connect_once_up()).aclose()
        async with open_bath(TCP(HOST, port), watchdog=30) as bath:
            await bath.set_target(37.5)
            await bath.turn_on()
            assert (await bath.target(), await bath.is_on()) == (37.5, True)
        async with open_bath(TCP(HOST, port), watchdog=30) as bath:
            with trio.fail_after(30):
                while await bath.is_on():
                    pass
