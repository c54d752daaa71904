"""A restart is not silent, and the hooks."""

from contextlib import suppress

import pytest
import trio

from simulators.source_meter import SourceMeter
from tests.scpi.bench import IDENTITY, Meter, give_up_after
from trio_commands import CommandError, Halted, RecoveryError, open_poll
from trio_commands.scpi import open_instrument
from trio_commands.testing import FakeDevice, explore


async def restart(meter):
    meter.hang_up()
    await trio.sleep(5)


@pytest.mark.parametrize(
    "set_up",
    [
        lambda smu: smu.write("OUTP ON"),
        lambda smu: smu.write("OUTP ON", urgent=True),
        lambda smu: smu.write_block("DATA", b"a"),
        lambda smu: smu.query("OUTP ON;*OPC?"),
        lambda smu: give_up_after(1, smu.query, "OUTP ON;TYPO?"),
    ],
)
async def test_a_restart_after_any_command_is_a_halt(set_up, caplog):
    async with (meter := Meter({b"OUTP ON;*OPC?": b"1\n"})).open() as smu:
        await set_up(smu)
        await restart(meter)
        with pytest.raises(Halted, match=r"lost its settings.*on_connect.*clear_halt\(\)"):
            await smu.query("ECHO? 1")
        smu.device.processor.clear_halt()
        assert await smu.query("ECHO? 2") == "2"
    assert b"ECHO? 1" not in meter.messages


async def test_only_an_urgent_read_passes_the_halt_that_follows_a_restart(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        await restart(meter)
        with pytest.raises(Halted, match="lost its settings"):
            await smu.query("ECHO? 1", read_only=True)
        with pytest.raises(Halted, match="lost its settings"):
            await smu.device.processor.run(smu.query, "ECHO? 2", read_only=True)
        assert await smu.query("ECHO? 3", urgent=True) == "3"
        assert await smu.device.processor.run(smu.query, "ECHO? 4", urgent=True) == "4"
        smu.device.processor.clear_halt()
        assert await smu.query("ECHO? 5", read_only=True) == "5"
    assert meter.messages == [b"OUTP ON", b"ECHO? 3", b"ECHO? 4", b"ECHO? 5"]


async def test_a_read_that_waits_for_the_new_connection_is_not_written(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        meter.hang_up()
        await trio.sleep(0.01)
        with pytest.raises(Halted):
            await smu.query("ECHO? 1", read_only=True)
    assert meter.messages == [b"OUTP ON"]


async def test_the_operators_halt_lets_reads_pass_once_the_restarts_halt_is_cleared(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        await restart(meter)
        await restart(meter)
        smu.device.processor.halt("door open")
        with pytest.raises(Halted, match="lost its settings"):
            await smu.query("ECHO? 1", read_only=True)
        smu.device.processor.clear_halt()
        smu.device.processor.halt("door open")
        assert await smu.query("ECHO? 2", read_only=True) == "2"


async def test_a_poll_reads_no_zero_after_a_restart(caplog):
    async def read_current():
        return await smu.query_values("MEAS:CURR?", read_only=True)

    async def switch_on():
        await smu.write("SOUR:VOLT 0.1;:OUTP ON")

    async with open_instrument((meter := SourceMeter()).wire.connect) as smu:
        await switch_on()
        async with open_poll(read_current, every=1) as poll:
            await trio.sleep(1.5)
            meter.restart()
            await trio.sleep(10)
            assert meter.wire.received.count(b"MEAS:CURR?") == 2
            smu.device.processor.clear_halt()
            await switch_on()
            await trio.sleep(1)
            assert meter.wire.received.count(b"MEAS:CURR?") == 3
            assert poll.latest.unwrap() == [1e-4]


async def test_a_request_that_waits_for_the_new_connection_is_not_written(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        meter.hang_up()
        await trio.sleep(0.01)
        with pytest.raises(Halted):
            await smu.write("VOLT 2")
    assert meter.messages == [b"OUTP ON"]


async def test_a_restart_after_a_halt_that_was_cleared_is_a_halt_too(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        for _ in range(2):
            await restart(meter)
            with pytest.raises(Halted):
                await smu.query("ECHO? 1")
            smu.device.processor.clear_halt()


async def test_one_restart_is_one_halt_even_if_the_instrument_is_slow_to_start(caplog):
    async with (meter := Meter()).open() as smu:
        await smu.write("OUTP ON")
        meter.is_deaf = True
        await restart(meter)
        smu.device.processor.clear_halt()
        await trio.sleep(30)
        meter.is_deaf = False
        await trio.sleep(30)
        assert await smu.query("ECHO? 1") == "1"


async def test_an_instrument_that_was_only_asked_goes_on():
    async with (meter := Meter()).open() as smu:
        await smu.query("ECHO? 1")
        smu.device.processor.pause()
        with pytest.raises(CommandError):
            await smu.write("never written", start_within=1)
        smu.device.processor.resume()
        await restart(meter)
        assert await smu.query("ECHO? 2") == "2"


async def test_on_connect_sets_it_up_again(caplog):
    async def set_up(smu):
        await smu.write(f"SETUP {smu.identity}")

    async with (meter := Meter()).open(on_connect=set_up) as smu:
        await restart(meter)
        await smu.query("ECHO? 1")
    assert meter.messages == [f"SETUP {IDENTITY}".encode()] * 2 + [b"ECHO? 1"]


@pytest.mark.parametrize(
    ("on_connect", "warning"),
    [(None, "lost its settings"), (lambda smu: smu.write("*RST"), "on_connect has run again")],
)
async def test_a_restart_is_logged(caplog, on_connect, warning):
    async with (meter := Meter()).open(on_connect=on_connect, name="smu") as smu:
        await smu.write("OUTP ON")
        assert not caplog.messages
        await restart(meter)
    [message] = caplog.messages
    assert message.startswith("smu: ")
    assert warning in message


@pytest.mark.parametrize(
    "hook",
    [
        ["A", "B"],
        ("A", lambda smu: smu.write("B")),
        lambda smu: [smu.write("A"), smu.write("B")],
        lambda smu: map(smu.write, "AB"),
    ],
)
@pytest.mark.parametrize("role", ["on_connect", "on_close"])
async def test_each_form_of_hook_writes_its_commands(role, hook):
    async with (meter := Meter()).open(**{role: hook}):
        pass
    assert meter.messages == [b"A", b"B"]


async def test_a_string_is_one_command(caplog):
    async with (meter := Meter()).open(on_connect="*RST", on_close="OUTP OFF"):
        await restart(meter)
    assert meter.messages == [b"*RST", b"*RST", b"OUTP OFF"]


async def test_on_connect_stops_at_its_first_failure():
    with pytest.raises(ZeroDivisionError):
        async with (meter := Meter()).open(on_connect=["A", lambda smu: 1 / 0, "B"]):
            pytest.fail("it opened")
    assert meter.messages == [b"A"]


async def test_an_empty_on_connect_restores_nothing_so_a_restart_is_a_halt(caplog):
    async with (meter := Meter()).open(on_connect=[]) as smu:
        await smu.write("OUTP ON")
        await restart(meter)
        with pytest.raises(Halted):
            await smu.query("ECHO? 1")


async def test_on_connect_may_be_a_plain_function():
    seen = []
    async with Meter().open(on_connect=seen.append) as smu:
        assert seen == [smu]


async def test_during_a_halt_on_connect_waits_for_clear_halt(caplog):
    async with (meter := Meter()).open(on_connect=lambda smu: smu.write("OUTP ON")) as smu:
        smu.device.processor.halt("door open")
        await restart(meter)
        with pytest.raises(RecoveryError, match="clear_halt"):
            await smu.query("ECHO? 1", read_only=True)
        await smu.write("OUTP OFF", urgent=True)
        await trio.sleep(600)
        assert meter.messages == [b"OUTP ON", b"OUTP OFF"]
        smu.device.processor.clear_halt()
        await smu.query("ECHO? 2")
    assert meter.messages[2:] == [b"OUTP ON", b"ECHO? 2"]


async def test_a_halt_stops_an_on_connect_that_has_begun(caplog):
    async def set_up(smu):
        await smu.query("ECHO? 1,1")
        await smu.write("OUTP ON")

    async with (meter := Meter()).open(on_connect=set_up, wait=False) as smu:
        await trio.sleep(0.5)
        smu.device.processor.halt()
        await trio.sleep(60)
    assert meter.messages == [b"ECHO? 1,1"]


async def test_an_on_connect_that_swallows_the_halt_runs_again_after_clear_halt(caplog):
    async def set_up(smu):
        await trio.sleep(1)
        with suppress(CommandError):
            await smu.write("OUTP ON")

    async with (meter := Meter()).open(on_connect=set_up, wait=False) as smu:
        await trio.sleep(0.5)
        smu.device.processor.halt()
        await trio.sleep(60)
        smu.device.processor.clear_halt()
        await smu.query("ECHO? 1")
    assert meter.messages == [b"OUTP ON", b"ECHO? 1"]


async def test_during_a_halt_on_connect_does_not_begin(caplog):
    calls = []
    async with (meter := Meter()).open(on_connect=calls.append) as smu:
        smu.device.processor.halt()
        await restart(meter)
    assert calls == [smu]


async def test_each_function_of_on_close_is_given_the_instrument_and_passes_the_halt(caplog):
    hooks = [lambda smu: smu.write("OUTP OFF"), lambda smu: smu.query("ECHO? 1")]
    async with (meter := Meter()).open(on_close=hooks) as smu:
        await smu.write("OUTP ON")
        await restart(meter)
    assert meter.messages == [b"OUTP ON", b"OUTP OFF", b"ECHO? 1"]


@pytest.mark.long
def test_a_recording_can_be_explored(tmp_path, caplog):
    async def measure(connect, **options):
        async with open_instrument(connect, on_close=switch_off, **options) as smu:
            await smu.write("SOUR:VOLT 0.1;:OUTP ON")
            for query, right in [("MEAS:CURR?", [1e-4]), ("OUTP?", [1])] * 2:
                with suppress(CommandError):
                    assert await smu.query_values(query) == right

    def switch_off(smu):
        return smu.write("OUTP OFF")

    async def scenario(trial):
        trial.inject_faults(fake := FakeDevice.replaying(path))
        with trial.cancellable(), suppress(CommandError):
            await measure(fake.connect)
        if b"SOUR:VOLT 0.1;:OUTP ON\n" in fake.received:
            assert fake.received[-1] == b"OUTP OFF\n"

    path = tmp_path / "smu.jsonl"
    trio.run(lambda: measure(SourceMeter().wire.connect, record=path))
    explore(scenario, runs=100, seed=0)
