"""The words of a failure: each is for a reader who has nothing else to go by."""

import re
from functools import partial

import pytest
import trio
from hypothesis import strategies as st

from tests.helpers import order_of_arrival
from tests.testing import bugs
from trio_commands import open_queue
from trio_commands.devices import Datagrams, open_device
from trio_commands.testing import (
    Delay,
    Drop,
    FakeDevice,
    cancel_everywhere,
    explore,
)
from trio_commands.testing._places import Place

EFFECTS = {
    Delay(1.5): "the reply comes `seconds` after its request, and holds back those behind it",
    Drop(): "the request is carried out, but its reply is lost",
}


def report_of(search, *args, **options):
    """The lines of the error and of its note, with no line numbers."""
    with pytest.raises(AssertionError) as caught:
        search(*args, **options)
    text = "\n".join([str(caught.value), *caught.value.__notes__])
    return re.sub(r"\.py:\d+", ".py", text).splitlines()


def story_of(scenario, **options):
    lines = report_of(explore, scenario, seed=0, **options)
    return lines[next(n for n, line in enumerate(lines) if line.endswith(":")) :]


def line_of(fn, offset):
    return f"test_story.py:{fn.__code__.co_firstlineno + offset}"


def test_a_cancellation_names_its_block_its_task_and_where_that_waited():
    async def heat():
        state.append("on")
        await trio.sleep(1)
        state.pop()

    async def operator(trial):
        await trio.sleep(2)
        with trial.cancellable() as scope:
            if not scope.cancel_called:
                await heat()
        assert not state

    async def scenario(trial):
        state.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(operator, trial)

    state = []
    with pytest.raises(ExceptionGroup) as caught:
        explore(scenario, seed=0, max_stall=0)
    heading, event, detail = caught.value.__notes__[0].splitlines()[:3]
    assert heading == "The smallest run that failed, with its tasks in a random order:"
    block = f"the block at operator ({line_of(operator, 2)})"
    assert event in [f"  1. At {at} s, {block} was cancelled in task 'operator'" for at in (2, 3)]
    place = f"heat ({line_of(heat, 2)}), called from operator ({line_of(operator, 4)})"
    assert detail == f"       Task 'operator' was at {place}"


def test_it_shows_where_a_command_was_though_that_runs_outside_the_block():
    async def heat():
        await trio.sleep(1)
        state.append("on")
        await trio.sleep(1)
        state.pop()

    async def scenario():
        async with open_queue(name="oven") as processor:
            await processor.enqueue_nowait(heat).wait()

    state = []
    with pytest.raises(AssertionError) as caught:
        cancel_everywhere(scenario, check=lambda: not state)
    heading, *lines = caught.value.__notes__[0].splitlines()
    assert re.fullmatch(r"The run that was cancelled at step \d+ failed:", heading)
    assert lines == [
        "  1. At 1 s, the scenario was cancelled in the main task",
        f"       The main task was at scenario ({line_of(scenario, 2)})",
        f"       Task 'oven worker' was at heat ({line_of(heat, 3)})",
    ]


def test_an_async_with_that_only_passes_a_cancellation_on_is_not_blamed():
    async def scenario():
        async with trio.open_nursery():
            state.append("on")
            await trio.sleep(1)
            state.pop()

    state = []
    assert report_of(cancel_everywhere, scenario, check=lambda: not state)[2:] == [
        "  1. At 0 s, the scenario was cancelled in the main task",
        "       The main task was at scenario (test_story.py)",
    ]


def test_tasks_of_one_name_are_numbered_and_a_crowd_is_cut_short():
    async def wait():
        waiting.append(None)
        await trio.sleep(1)
        waiting.pop()

    async def scenario():
        waiting.clear()
        async with trio.open_nursery() as nursery:
            for _ in range(7):
                nursery.start_soon(wait)

    waiting = []
    assert report_of(cancel_everywhere, scenario, check=lambda: not waiting)[3:] == [
        "       Task 'wait' was at wait (test_story.py)",
        *(f"       Task 'wait' #{n} was at wait (test_story.py)" for n in (2, 3, 4, 5)),
        "       ... and 2 more",
    ]


def test_a_stall_is_followed_by_the_steps_that_it_brought_together_and_not_by_the_cleanup():
    story = story_of(partial(bugs.lost_wake_up, is_mended=False))
    assert re.fullmatch(r"  1\. At \S+ s, the whole program stalled for \S+ s", story[1])
    assert "       Then task 'produce' went on from produce (bugs.py)" in story
    assert not any("main task" in line for line in story)


def test_a_failure_that_needs_only_an_order_says_so():
    async def scenario(trial):
        order = await order_of_arrival(3)
        orders.append(order)
        assert order == orders[0]

    orders = []
    assert story_of(scenario)[1:] == ["  It had no cancellation, stall or fault"]


@pytest.mark.parametrize(("fault", "effect"), EFFECTS.items())
def test_a_fault_names_its_fake_and_says_what_it_did(fault, effect):
    async def scenario(trial):
        fake = FakeDevice(bytes.upper, bugs.LINES, name="pump")
        fake.inject(fault)
        await (await fake.connect()).send_all(b"go\n")
        raise AssertionError

    assert story_of(scenario)[1:4] == [
        f"  1. At 0 s, request 1 to the fake 'pump' got {fault}",
        "       The request: b'go'",
        f"       The fault: {effect}",
    ]


def test_it_ends_with_the_last_requests_of_this_run_to_each_fake():
    async def scenario(trial):
        lines, packets = await bath.connect(), await plc.connect()
        for number in range(1, 8):
            await trio.sleep(1)
            await lines.send_all(b"T%d?\n" % number)
        await packets.send(bytes([8, 4, 0, 255]))
        await packets.send(bytes(17))
        assert not trial.draw(st.booleans())

    bath = FakeDevice(bytes.upper, bugs.LINES, name="bath")
    plc = FakeDevice(bytes, Datagrams())
    assert story_of(scenario, max_stall=0)[1:] == [
        "  1. At 7 s, the scenario drew True",
        "The last requests to the fake 'bath':",
        *(f"  Request {n}, at {n} s: b'T{n}?'" for n in range(3, 8)),
        "The last requests to the fake:",
        "  Request 1, at 7 s: 08 04 00 ff",
        "  Request 2, at 7 s: " + "00 " * 16 + "...",
    ]


def test_what_is_sent_while_a_deadlock_is_broken_up_is_no_part_of_the_story():
    async def scenario(trial):
        stream = await (fake := FakeDevice(bytes.upper, bugs.LINES)).connect()
        fake.inject(Drop())
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await stream.send_all(b"off\n")

    assert story_of(scenario)[1:] == ["  It had no cancellation, stall or fault"]


def test_a_fake_that_outlives_a_run_gets_no_fault_from_that_runs_trial():
    async def scenario(trial):
        stream = await fake.connect()
        await stream.send_all(b"a\n")
        assert await stream.receive_some() == b"A\n"
        trial.inject_faults(fake, st.just(Drop()))
        await stream.send_all(b"b\n")

    fake = FakeDevice(bytes.upper, bugs.LINES)
    assert explore(scenario, runs=60, seed=0) >= 60


@pytest.mark.parametrize(("given", "name"), [(None, "bath"), ("left bath", "left bath")])
async def test_a_fake_is_named_after_the_device_that_opened_it(given, name):
    fake = FakeDevice(bytes.upper, bugs.LINES, name=given)
    assert fake.name == given
    async with open_device(fake.connect, bugs.LINES, watchdog=1, name="bath"):
        assert fake.name == name


def test_a_replaying_fake_takes_a_name_too():
    path = __file__.replace("test_story.py", "version_1.jsonl")
    assert FakeDevice.replaying(path, name="bath").name == "bath"
    with pytest.raises(TypeError, match="name must be a string, not 1"):
        FakeDevice.replaying(path, name=1)


MAIN, FETCH = ("/app/main.py", 1, "main"), ("/app/net/client.py", 2, "fetch")
POOL = ("/env/site-packages/httpcore/_async/pool.py", 3, "handle")
WAIT = ("/usr/lib/dist-packages/httpcore/_synchronization.py", 4, "wait")


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ([MAIN], "main (main.py:1)"),
        ([MAIN, MAIN, FETCH], "fetch (client.py:2), called from main (main.py:1)"),
        ([POOL, WAIT], "wait (httpcore/_synchronization.py:4)"),
        (
            [MAIN, FETCH, POOL, WAIT],
            "wait (httpcore/_synchronization.py:4), called from fetch (client.py:2)",
        ),
    ],
)
def test_a_place_is_the_line_that_waits_and_its_nearest_caller_that_is_not_installed(lines, text):
    assert str(Place(lines)) == text
