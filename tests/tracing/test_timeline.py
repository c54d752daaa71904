import gc
import json
import math
import weakref
from collections import Counter
from contextlib import suppress
from itertools import combinations

import pytest
import trio

from tests.helpers import fail, noop
from tests.tracing.helpers import bars, page_data, trace_events
from trio_commands import CommandTimeoutError, open_processor, open_queue
from trio_commands.chains import (
    CommandExecutor,
    ForEach,
    Parallel,
    ParallelForEach,
    Race,
    TryCatch,
    logged,
    retry,
    wiretap,
)
from trio_commands.tracing import Timeline, observe

AWKWARD = '"it\'s" [a] </script><!-- &amp; __LANES__\n温度 \x1b[2J'


def sleeps(name, seconds):
    return logged(name, lambda _: trio.sleep(seconds))


async def test_the_table():
    async with open_processor(watchdog=2, recover=lambda: trio.sleep(1), name="bath") as processor:
        with Timeline().record(processor) as timeline, timeline.record(processor):
            processor.enqueue_nowait(CommandExecutor(sleeps("heat", 1)).run, name="ramp")
            processor.enqueue_nowait(noop, name="un\nwanted").cancel()
            with suppress(CommandTimeoutError):
                await processor.run(trio.sleep_forever, name="stall", delay_before_next=0.5)
            processor.enqueue_nowait(trio.sleep, 1.5)
            await trio.sleep(2)
            assert "unfinished" in str(timeline)
    assert str(timeline).splitlines() == [
        "start  waited   took  result      lane  name",
        "0.000   0.000         cancelled   bath  un\\nwanted",
        "0.000   0.000  1.000  finished    bath  ramp",
        "0.000          1.000  finished    bath    heat",
        "1.000   1.000  2.000  watchdog    bath  stall",
        "3.000          0.500              bath  (settling)",
        "3.500          1.000  finished    bath  (recovery)",
        "4.500   1.500  0.500  unfinished  bath  sleep",
    ]


async def test_it_keeps_the_newest_events_and_none_of_the_users_data():
    class Secret(Exception):
        pass

    timeline = Timeline(max_events=4)
    assert page_data(timeline.to_html()) == json.loads(timeline.to_chrome_trace())["traceEvents"]
    async with open_queue() as processor:
        with timeline.record(processor), suppress(Secret):
            for name in "abc":
                await processor.run(noop, name=name)
            reference = weakref.ref(secret := Secret("password"))
            await processor.run(fail, secret)
    del secret
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert (len(timeline), reference()) == (4, None)
    assert [line.split()[-1] for line in str(timeline).splitlines()] == ["name", "c", "fail"]


async def test_names_come_out_as_typed_with_a_lane_for_each_processor():
    async with open_queue(name=AWKWARD) as first, open_queue(name=AWKWARD) as second:
        with Timeline().record(first, second) as timeline:
            await first.run(second.run, noop, name=AWKWARD, delay_before_next=math.inf)
            await CommandExecutor(sleeps(AWKWARD, 1)).run()
    lanes = page_data(timeline.to_html())
    assert [lane["name"] for lane in lanes] == [AWKWARD, f"{AWKWARD} (2)", "chains"]
    assert lanes[2]["running"] == [
        {"bars": [[0, 1, "step", "finished", AWKWARD, {}]], "traffic": []}
    ]
    events = json.loads(timeline.to_chrome_trace())["traceEvents"]
    assert [e["name"] for e in events if e["ph"] == "X"] == [AWKWARD, "noop", AWKWARD]
    assert "\x1b" not in str(timeline)
    with pytest.raises(TypeError, match=r"device\.processor"), timeline.record("bath"):
        pass


async def test_concurrent_steps_nest_properly_in_the_chrome_trace_and_share_no_row():
    chain = CommandExecutor(
        wiretap(sleeps("tap", 9)),
        Parallel(CommandExecutor(sleeps("a", 1), sleeps("b", 2)), sleeps("c", 2), sleeps("d", 4)),
        Race(sleeps("winner", 1), sleeps("loser", 2)),
    )
    async with open_queue() as processor:
        with Timeline().record(processor) as timeline:
            processor.enqueue_nowait(chain.run)
            await processor.run(noop)
    events = json.loads(timeline.to_chrome_trace())["traceEvents"]
    assert all({"ph", "name", "pid", "tid"} <= event.keys() for event in events)
    assert Counter(event["ph"] for event in events) == {"M": 1, "b": 2, "e": 2, "X": 13}
    slices = {e["name"]: e for e in events if e["ph"] == "X"}
    for a, b in combinations(slices.values(), 2):
        (_, first_end), (second_start, second_end) = sorted(
            ((e["ts"], e["ts"] + e["dur"]) for e in (a, b)), key=lambda s: (s[0], -s[1])
        )
        assert a["tid"] != b["tid"] or second_start >= first_end or second_end <= first_end
    assert len({slices[name]["tid"] for name in ("a", "c", "d", "tap")}) == 4
    assert (slices["loser"]["args"], slices["d"]["dur"]) == ({"result": "cancelled"}, 4_000_000)
    for row in page_data(timeline.to_html())[0]["running"]:
        assert all(a[1] <= b[0] for a, b in combinations(row["bars"], 2))


async def test_a_command_keeps_its_start_and_its_steps_when_older_events_are_dropped():
    chain = CommandExecutor(*[sleeps("step", 1)] * 100)
    async with open_queue() as processor:
        with Timeline(max_events=10).record(processor) as timeline:
            await processor.run(chain.run)
    _, first, *steps = str(timeline).splitlines()
    assert first.split() == ["0.000", "100.000", "finished", "processor", "run"]
    assert all(line.split()[1:] == ["1.000", "finished", "processor", "step"] for line in steps)


async def test_a_chain_that_relaunches_itself_can_be_shown():
    with Timeline().record() as timeline:
        async with trio.open_nursery() as nursery:
            chain = CommandExecutor(
                lambda _: len(timeline) < 3000 and nursery.start_soon(chain.run)
            )
            await chain.run()
    assert max(map(len, str(timeline).splitlines())) < 200


def flaky(failures):
    """A step that takes 1 s, and fails on the calls for which `failures` has a 1."""
    failures = iter(failures)
    return logged("measure", lambda _: fail(OSError(), 1) if next(failures) else trio.sleep(1))


async def steer_a_loop():
    measure = retry(flaky([0, 1, 1, 0]), on=OSError, backoff=0)
    loop = ForEach("rail", "ab").add(sleeps("settle", 1)).add(measure)
    async with CommandExecutor(loop, sleeps("soak", 9)).open_run() as run:
        for time, act in [(0.5, run.pause), (2, run.resume), (4.5, run.pause), (7, run.resume)]:
            await trio.sleep_until(time)
            act()
        await trio.sleep_until(10)
        run.skip()


async def test_passes_attempts_pauses_and_skips_show_in_every_output():
    with Timeline().record() as timeline:
        await steer_a_loop()
    assert str(timeline).splitlines() == [
        "start  waited   took  result    lane    name",
        "0.000          9.000  finished  chains  for rail",
        "0.000          1.000  finished  chains    settle [pass 1]",
        "1.000          1.000            chains    (paused)",
        "2.000          1.000  finished  chains    measure [pass 1]",
        "2.000          1.000  finished  chains      attempt 1",
        "3.000          1.000  finished  chains    settle [pass 2]",
        "4.000          5.000  finished  chains    measure [pass 2]",
        "4.000          1.000  aborted   chains      attempt 1",
        "5.000          2.000            chains      (paused)",
        "7.000          1.000  aborted   chains      attempt 2",
        "8.000          1.000  finished  chains      attempt 3",
        "9.000          1.000  skipped   chains  soak",
    ]
    top, steps, _ = page_data(timeline.to_html())[0]["running"]
    assert top["bars"][1] == [9, 10, "step", "skipped", "soak", {}]
    assert [bar[5].get("pass") for bar in steps["bars"]] == [1, None, 1, 2, 2]
    assert bars(timeline, "running")[2][2:4] == [("paused", 5, 7), ("attempt 2", 7, 8)]
    args = {event["name"]: event["args"] for event in trace_events(timeline, "X")}
    assert args["measure"] == {"result": "finished", "pass": 2}
    assert (args["soak"], args["attempt 2"]) == ({"result": "skipped"}, {"result": "aborted"})


async def test_an_observer_hears_only_steps_under_their_own_names():
    events = []
    with observe(events.append), Timeline().record():
        await steer_a_loop()
    assert Counter(e.name for e in events) == {"for rail": 2, "settle": 4, "measure": 4, "soak": 2}


async def test_steps_show_inside_their_attempt_and_a_skip_marks_only_what_it_ended():
    inner = CommandExecutor(flaky([1, 0]), retry(sleeps("soak", 9), on=OSError), name="inner")
    with Timeline().record() as timeline:
        async with CommandExecutor(retry(inner, on=OSError, backoff=1)).open_run() as run:
            await trio.sleep(4)
            run.skip()
    assert str(timeline).splitlines()[1:] == [
        "0.000          4.000  finished  chains  inner",
        "0.000          1.000  aborted   chains    attempt 1",
        "0.000          1.000  aborted   chains      measure",
        "2.000          2.000  finished  chains    attempt 2",
        "2.000          1.000  finished  chains      measure",
        "3.000          1.000  skipped   chains      soak",
        "3.000          1.000  skipped   chains        attempt 1",
    ]


async def test_the_chrome_trace_keeps_waits_with_their_processor_and_names_them_as_waits():
    async with open_queue() as processor:
        with Timeline().record(processor) as timeline:
            processor.enqueue_nowait(trio.sleep, 1, name="heat", delay_before_next=1)
            await processor.run(noop, name="measure")
            processor.halt("door")
    begins, ends = trace_events(timeline, "b"), trace_events(timeline, "e")
    assert [(event["name"], event["ts"] / 1e6) for event in begins] == [
        ("waiting", 0),
        ("waiting: measure", 0),
        ("settling", 1),
        ("settling: heat", 1),
        ("halted", 2),
        ("halted: door", 2),
    ]
    assert not any("id" in event for event in begins + ends)
    begun, ended = (Counter(e["id2"]["local"] for e in events) for events in (begins, ends))
    assert begun == ended and list(begun.values()) == [2, 2, 2]


async def test_the_steps_of_a_rollback_are_marked_in_every_output():
    block = TryCatch().add(sleeps("push", 9)).do_rollback().add(sleeps("restore", 1))
    async with open_processor(watchdog=2, name="jobs") as processor:
        with Timeline().record(processor) as timeline, suppress(CommandTimeoutError):
            await processor.run(CommandExecutor(block, name="deploy").command())
    assert [line.split(maxsplit=3)[-1] for line in str(timeline).splitlines()[-2:]] == [
        "jobs      push",
        "jobs      restore [rollback]",
    ]
    assert "restore [rollback]" in timeline.to_chrome_trace()
    assert '"traits":["rollback"]' in timeline.to_html().replace(" ", "")


async def test_each_pass_of_a_fan_out_is_a_branch():
    loop = ParallelForEach("n", "abc", concurrency=2).add(lambda _: trio.sleep(1), name="push")
    async with open_processor(watchdog=5, name="jobs") as processor:
        with Timeline().record(processor) as timeline:
            await processor.run(CommandExecutor(loop, name="deploy").command())
    rows = [line.split() for line in str(timeline).splitlines() if "push" in line]
    assert [(row[0], " ".join(row[-3:])) for row in rows] == [
        ("0.000", "push [pass 1]"),
        ("0.000", "push [pass 2]"),
        ("1.000", "push [pass 3]"),
    ]
    events = json.loads(timeline.to_chrome_trace())["traceEvents"]
    assert len({each["tid"] for each in events if each["name"] == "push" and not each["ts"]}) == 2
