"""`cancel_everywhere`, `check_invariants`, `FakeDevice` and the pytest plugin."""

from contextlib import suppress
from functools import partial

import pytest
import trio

from tests.helpers import fail, noop
from trio_commands import open_queue, reserve
from trio_commands.devices import Delimited
from trio_commands.testing import (
    Delay,
    Disconnect,
    Drop,
    FakeDevice,
    Split,
    cancel_everywhere,
    check_invariants,
)
from trio_commands.tracing import Admission, Event, EventKind

pytest_plugins = ["pytester"]


class Heater:
    is_on = False

    async def switch(self, is_on):
        await trio.sleep(1)
        self.is_on = is_on

    async def scenario(self, shield):
        async with open_queue() as processor:
            try:
                await processor.run(self.switch, True)
                await trio.sleep(60)
            finally:
                with trio.CancelScope(shield=shield):
                    await processor.run(self.switch, False)

    def check(self):
        assert not self.is_on


def test_cancel_everywhere_finds_a_cleanup_that_lacks_its_shield():
    heater = Heater()
    assert cancel_everywhere(partial(heater.scenario, True), check=heater.check) > 5
    with pytest.raises(AssertionError, match=r"main task was at scenario \(test_tools.py:\d+\)"):
        cancel_everywhere(partial(heater.scenario, False), check=heater.check)


def test_cancel_everywhere_runs_once_for_each_step_in_the_same_order():
    async def arrive(n):
        orders[-1].append(n)

    async def scenario():
        orders.append([])
        async with trio.open_nursery() as nursery:
            for n in range(8):
                nursery.start_soon(arrive, n)

    orders = []
    assert cancel_everywhere(scenario) == len(orders) == 10
    assert all(order == orders[0] for order in orders)


def test_cancel_everywhere_raises_a_failure_as_it_is():
    with pytest.raises(OSError, match="undisturbed"):
        cancel_everywhere(partial(fail, OSError()))
    with pytest.raises(AssertionError, match="deadlock"):
        cancel_everywhere(trio.sleep_forever)


async def test_cancel_everywhere_is_for_plain_code():
    with pytest.raises(RuntimeError, match="plain test"):
        cancel_everywhere(noop)


FORGED = {kind.name[0]: kind for kind in list(EventKind)[:6]} | {
    "Y": EventKind.RECOVERY_STARTED,
    "Z": EventKind.RECOVERY_ENDED,
    "H": EventKind.HALTED,
    "K": EventKind.HALT_CLEARED,
    "S": EventKind.SENT,
    "V": EventKind.RECEIVED,
    "X": EventKind.DISCARDED,
    "D": EventKind.DEVICE_STATE,
}


def forge(processor, story):
    """`P1 R1 F1`: kinds by the letters above, and ids. `P2/1` is nested in 1; `P2=1` replaces it.

    `!` preempts and `^` has priority. `u` is urgent, `r` read-only, `x` exclusive, `v` a
    reservation, and `o` out of order.
    """
    parents = {}
    for word in story.split():
        number = -int(word[1])
        parents.setdefault(number, -int(word[-1]) if "/" in word else None)
        detail = Admission(
            preempt="!" in word,
            replaces=-int(word[-1]) if "=" in word else None,
            urgent="u" in word,
            read_only="r" in word,
            exclusive="x" in word or "v" in word,
            reserves="v" in word,
            out_of_order="o" in word,
        )
        event = Event(FORGED[word[0]], number, parents[number], "forged", "^" in word, 0, detail)
        processor._scheduler.publisher.emit(event)


@pytest.mark.parametrize(
    ("story", "violation"),
    [
        ("P1 P2 R1 R2", "overlapped"),
        ("P1 R1 Y2", "overlapped"),
        ("P1 P2 R2", "out of order"),
        ("P1 P2^ R1", "out of order"),
        ("P1^ P2! R1", "out of order"),
        ("P1 F1", "illegal transition"),
        ("P1 C1 R1", "illegal transition"),
        ("P1 R1 R1", "illegal transition"),
        ("P1 R1 P1", "illegal transition"),
        ("A1", "illegal transition"),
        ("P1 R1 F1 W1", "ended twice"),
        ("P1 P2 P3=1 C1 R2", "out of order"),
        ("P1! P2u R1", "out of order"),
        ("P1 P2r R2", "out of order"),
        ("P1v R1 P2r P3r R3", "out of order"),
        ("P1v R1 P2 P3r F1 R3", "out of order"),
        ("P1o P2 P3 R3", "out of order"),
        ("P1 R1 P2/1 P3/1 R3", "out of order"),
        ("P1 R1 P2/1 R2 F1 P3 R3", "overlapped"),
        ("P1u R1 P2u R2", "overlapped"),
        ("P1 R1 P2u R2 P3/1 R3", "overlapped"),
        ("P1 R1 P2u R2 P3u/1 R3", "overlapped"),
        ("P1 R1 P2u R2 Y3/1", "overlapped"),
        ("P1u R1 P2u/1 P3u/1 R2 R3", "overlapped"),
        ("P1v R1 P2 R2", "overlapped"),
        ("P1x R1 P2r R2", "overlapped"),
        ("P1v R1 P2/1 R2 P3r R3", "overlapped"),
        ("P1v R1 P2r R2 P3/1 R3", "overlapped"),
        ("P1v R1 P2r R2 F1 P3 R3", "overlapped"),
        ("P1 H9 R1", "in spite of a halt"),
        ("H9 P1! R1", "in spite of a halt"),
        ("P1 H9 K9 R1", "in spite of a halt"),
        ("H9 P1 K9 R1", "in spite of a halt"),
    ],
)
async def test_check_invariants_catches_each_violation(story, violation):
    async with open_queue() as processor:
        with pytest.raises(AssertionError, match=f"(?s){violation}.*The last events.*'forged'"):
            with check_invariants(processor):
                forge(processor, story)
        with pytest.raises(OSError, match=violation), check_invariants(processor):
            forge(processor, story)
            raise OSError


@pytest.mark.parametrize(
    "story",
    [
        "P1 P2 P3 P4 R1 R2 R3 R4",
        "P1 R1 P2x R2",
        "P1 R1 P2v R2",
        "P1 R1 Y2",
        "P1x R1 P2 R2",
        "Y1 P2 R2",
        "P1u R1 P2 R2",
        "P1v R1 P2r P3r R2 R3",
        "P1 R1 P2/1 P3/1 R2 R3",
        "P1 P2 R1 R2 P3x/1 R3",
        "P1 P2 R1 R2 Y3/1",
        "P1 P2 R1 R2 P3x/1 P4x/2 R3 R4",
    ],
)
async def test_check_invariants_catches_overlaps_that_concurrency_does_not_allow(story):
    async with open_queue(concurrency=3) as processor:
        with pytest.raises(AssertionError, match=rf"#-{story.split()[-1][1]}\) overlapped"):
            with check_invariants(processor):
                forge(processor, story)


@pytest.mark.parametrize(
    ("concurrency", "story"),
    [
        (3, "P1 P2 P3 R1 R2 R3"),
        (3, "P1 P2 R1 R2 P3x/1 P4x/2 R3 F3 F1 R4"),
        (1, "P1x R1 P2u R2 P3u/2 R3"),
        (1, "P1v R1 P2u R2 Y3/2"),
        (1, "Y1 P2u R2 F2 Z1"),
        (1, "P1u P2u R2 F2 R1"),
        (1, "P1v R1 P2 P3r Y4 Z4 R3 F3 P5/1 R5 F5 F1 R2"),
        (1, "P1r H9 P2u R2 F2 R1 F1 K9 P3 R3"),
        (1, "H9 Y1 P2/1 R2"),
        (1, "P1o P2 P3o R3 F3 R2 F2 R1"),
        (1, "P1 S1 V1 X1 D1 R1 S2 F1 V1"),
    ],
)
async def test_check_invariants_allows_what_the_rules_allow(concurrency, story):
    """The story passes, so the first fault that it finds is the one that is put after it."""
    async with open_queue(concurrency=concurrency) as processor:
        with pytest.raises(AssertionError, match=r"^'forged' \(#-8\) made an illegal"):
            with check_invariants(processor):
                forge(processor, f"{story} F8")


async def test_check_invariants_can_join_a_reservation_and_a_halt():
    async with open_queue() as processor, reserve(processor, watchdog=9):
        with check_invariants(processor):
            processor.enqueue_nowait(noop)
            reads = processor.enqueue_nowait(noop, read_only=True)
            async with processor.exclusive(watchdog=9):
                await processor.run(noop, urgent=True)
            await trio.sleep(1)
        assert reads.started
    async with open_queue() as processor:
        processor.halt()
        with pytest.raises(AssertionError, match="halt"), check_invariants(processor):
            forge(processor, "P1 R1")


async def test_check_invariants_can_join_a_busy_processor():
    async with open_queue() as processor:
        await processor.enqueue(trio.sleep, 1)
        processor.enqueue_nowait(noop)
        processor.enqueue_nowait(noop, key="k")
        with check_invariants(processor):
            processor.enqueue_nowait(noop)
            processor.enqueue_nowait(noop, key="k")
            await processor.wait_idle()
    assert processor.statistics().finished == 4


async def test_a_fake_device_keeps_its_replies_in_order(log):
    async def respond(request):
        await trio.lowlevel.checkpoint()
        return request.upper()

    async def emit():
        await trio.sleep(2.5)
        wire.emit(b"event")

    wire = FakeDevice(respond, Delimited(b"\r", send=b"\n"))
    wire.emit(b"lost")
    for fault in (Delay(2), None, Drop(), Split(1, 1), Disconnect()):
        wire.inject(fault)
    async with await wire.connect() as stream, trio.open_nursery() as nursery:
        nursery.start_soon(emit)
        await stream.wait_send_all_might_not_block()
        await stream.send_all(b"a\rb\rc\rdd\re\rf\r")
        while byte := await stream.receive_some(1):
            log(bytes(byte))
        with pytest.raises(trio.BrokenResourceError):
            await stream.send_all(b"g\r")
    assert b"".join(byte for byte, time in log if time == 2) == b"A\nB\nD"
    assert b"".join(byte for byte, time in log if time == 3) == b"D\nevent\n"
    assert wire.received == [b"a", b"b", b"c", b"dd", b"e", b"f"]


async def test_a_fake_devices_own_error_reaches_the_reader():
    wire = FakeDevice(lambda _: 1 / 0, Delimited(b"\n"))
    with pytest.raises(TypeError, match=r"Drop\(\)"):
        wire.inject(Drop)
    stream = await wire.connect()
    await stream.send_all(b"a\n")
    with pytest.raises(trio.BrokenResourceError, match="ZeroDivisionError"):
        await stream.receive_some()


def test_the_fixtures(pytester):
    pytester.makepyfile(
        """
        import pytest, trio
        from trio_commands.chains import CommandExecutor

        @pytest.mark.trio
        async def test_passes(command_processor, autojump_clock):
            command_processor.enqueue_nowait(trio.sleep_forever)

        @pytest.mark.trio
        async def test_fails(command_processor, command_timeline, autojump_clock):
            await command_processor.run(CommandExecutor(len).run, name="ramp")
            assert False
        """
    )
    result = pytester.runpytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*command timeline*", "*finished*ramp", "*finished*len"])


@pytest.mark.parametrize("respond", [lambda _: "text", lambda _: pytest.fail("broken")])
def test_a_broken_respond_fails_the_trial_though_the_driver_swallows_errors(respond):
    async def scenario():
        stream = await FakeDevice(respond, Delimited(b"\n")).connect()
        with suppress(trio.BrokenResourceError):
            await stream.send_all(b"a\n")
            await stream.receive_some()

    with pytest.raises((TypeError, pytest.fail.Exception)):
        cancel_everywhere(scenario)


def test_a_check_that_returns_false_fails():
    with pytest.raises(AssertionError, match="returned False"):
        cancel_everywhere(noop, check=lambda: False)
