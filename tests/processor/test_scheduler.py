"""The scheduler and its queue on their own: no Trio runs here, and the test plays the tasks."""

import random
from math import inf
from types import SimpleNamespace

import pytest

from trio_commands import Halted, RecoveryError, State
from trio_commands._processor.rules.gate import Gate
from trio_commands._processor.rules.job import Job
from trio_commands._processor.rules.levels import Level
from trio_commands._processor.rules.options import GROUP, NO_OPTIONS
from trio_commands._processor.rules.queue import Queue
from trio_commands._processor.rules.scheduler import RECOVER, START, WAIT, Scheduler


class Task:
    child_nurseries = ()


class Bus:
    """A supervisor."""

    def __init__(self, *blocked):
        self.blocked, self.refusals, self.questions = set(blocked), {}, 0

    def is_blocked(self, group):
        self.questions += 1
        return group in self.blocked

    def refusal(self, group):
        return self.refusals.get(group)


class Bench:
    """A scheduler with a clock that the test sets. Jobs go by their names."""

    def __init__(self, slots=1, capacity=inf, bus=None):
        self.time, self.jobs, self.turns, self.woken = 0, {}, {}, []
        thread = SimpleNamespace(now=lambda: self.time, call=lambda fn, *args: fn(*args))
        top = Level(NO_OPTIONS, slots, capacity)
        self.scheduler = Scheduler(thread, top, Gate(lambda: None, 5), bus)
        self.scheduler.wake_worker = lambda: self.woken.append("worker")

    def make(self, name, inside=None, group=None, **given):
        level = self.scheduler.top if inside is None else self.turns[inside].open_inner()
        own = {flag: given.pop(flag) for flag in ("is_exclusive", "reserves") if flag in given}
        options = level.defaults.updated({"name": name, GROUP: group, **given}).replaced(**own)
        job = self.jobs[name] = Job(None, options, self.scheduler, level, None)
        job.wakeup = SimpleNamespace(wake=lambda: self.woken.append(name))
        return job

    def submit(self, names, **options):
        for name in names.split():
            assert self.scheduler.try_submit(self.make(name, **options))

    def action(self, name):
        job = self.jobs[name]
        return self.scheduler.action_for(job) if self.scheduler.next_in(job.level) is job else WAIT

    def start_all(self):
        """Start whatever was woken and may start, as the tasks would. Returns their names."""
        started = []
        while self.woken:
            job = self.jobs.get(name := self.woken.pop(0))
            if job and self.action(name) is START and self.scheduler.may_still_start(job):
                self.turns[name] = self.scheduler.start(job, Task())
                self.scheduler.publisher.publish(job, State.RUNNING)
                started.append(name)
            elif job and self.action(name) is WAIT:
                self.scheduler.wake(job.level)
        return " ".join(started)

    def end(self, name, verdict=State.FINISHED):
        self.jobs[name].decide(verdict, None)
        self.scheduler.end(self.jobs[name], self.turns[name])
        return self.start_all()

    def wait_until(self, time):
        self.time = time
        self.scheduler.on_alarm()
        return self.start_all()


def test_only_the_first_job_is_woken_and_it_keeps_its_place_until_it_starts():
    bench = Bench()
    bench.submit("a b")
    assert bench.woken == ["a"]
    bench.submit("high", priority=1)
    assert [bench.start_all(), bench.end("high"), bench.end("a")] == ["high", "a", "b"]


def test_each_start_wakes_the_next_while_there_are_slots():
    bench = Bench(slots=3)
    bench.submit("a b c d e")
    assert [bench.start_all(), bench.end("b"), bench.end("a")] == ["a b c", "d", "e"]


def test_settling_comes_first_and_then_a_worker_recovers():
    bench = Bench()
    bench.submit("a b", delay_before_next=2)
    bench.start_all()
    assert (bench.end("a", State.ABORTED), bench.action("b")) == ("", WAIT)
    assert bench.scheduler.deadlines.alarm.rings_at == 2
    bench.time = 2
    bench.scheduler.on_alarm()
    assert (bench.action("b"), bench.woken) == (RECOVER, ["worker"])
    turn = bench.scheduler.start_recovery(bench.scheduler.top, Task())
    assert bench.action("b") is WAIT
    bench.scheduler.end_recovery(turn, has_succeeded=True)
    assert bench.start_all() == "b"


def test_when_its_time_is_up_an_ordinary_job_ends_and_an_urgent_one_starts():
    bench = Bench()
    bench.submit("slow")
    bench.start_all()
    bench.submit("ordinary", start_within=1)
    bench.submit("urgent", start_within=2, urgent=True)
    assert (bench.wait_until(1), bench.jobs["ordinary"].state) == ("", State.WATCHDOG)
    assert bench.wait_until(2) == "urgent"


def test_a_pause_a_halt_and_closing_combine():
    bench = Bench()
    bench.scheduler.set_paused(True)
    bench.submit("writes")
    bench.submit("reads", read_only=True)
    bench.scheduler.halt("door")
    assert isinstance(bench.jobs["writes"].error, Halted)
    assert (bench.start_all(), bench.jobs["reads"].state) == ("", State.PENDING)
    bench.submit("stop", urgent=True, start_within=9)
    bench.scheduler.close()
    assert (bench.start_all(), bench.jobs["reads"].state) == ("stop", State.CANCELLED)


def test_guests_alternate_with_a_reservations_own_unless_priority_decides():
    bench = Bench()
    bench.submit("soak", is_exclusive=True, reserves=True)
    bench.start_all()
    bench.submit("writes")
    bench.submit("r1 r2", read_only=True)
    bench.submit("o1 o2", inside="soak")
    order = [bench.start_all()]
    bench.submit("h1 h2", read_only=True, priority=1)
    while name := bench.end(order[-1]):
        order.append(name)
    assert order == ["o1", "h1", "h2", "o2", "r1", "r2"]
    assert bench.end("soak") == "writes"


def test_a_turn_outlasts_its_job_while_anything_is_nested_in_it():
    bench = Bench()
    bench.submit("outer next")
    bench.start_all()
    bench.submit("inner", inside="outer")
    assert [bench.start_all(), bench.end("outer"), bench.end("inner")] == ["inner", "", "next"]


@pytest.mark.parametrize("inside", [None, "outer"])
def test_a_blocked_group_is_passed_over_and_keeps_its_place(inside):
    bench = Bench(bus=(bus := Bus(1)))
    if inside:
        bench.submit(inside)
        bench.start_all()
    bench.submit("a1 b1", group=1, inside=inside)
    bench.submit("a2 b2", group=2, inside=inside)
    assert bench.start_all() == "a2"
    assert [job.name for job in bench.jobs["a1"].level.queue] == ["a1", "b1", "b2"]
    bus.blocked.clear()
    bench.scheduler.unblock(1)
    assert [bench.end("a2"), bench.end("a1"), bench.end("b1")] == ["a1", "b1", "b2"]


def test_keys_timers_and_a_halt_reach_a_blocked_group():
    bench = Bench(bus=Bus(1))
    bench.submit("old", group=1, key="k")
    bench.submit("late", group=1, start_within=1)
    bench.submit("new", group=1, key="k")
    assert [job.name for job in bench.scheduler.queue] == ["new", "late"]
    assert bench.wait_until(1) == ""
    bench.scheduler.halt(None)
    states = [job.state for job in bench.jobs.values()]
    assert states == [State.CANCELLED, State.WATCHDOG, State.CANCELLED]


def test_start_within_0_is_refused_in_a_blocked_group():
    bench = Bench(slots=5, bus=Bus(1))
    bench.submit("free", group=2, start_within=0)
    bench.submit("blocked", group=1, start_within=0)
    assert (bench.wait_until(0), bench.jobs["blocked"].state) == ("free", State.WATCHDOG)


def test_an_urgent_job_waits_for_its_group_only_until_its_time_is_up():
    bench = Bench(bus=(bus := Bus(1)))
    bus.refusals[1] = OSError("it rests")
    bench.submit("stop", group=1, urgent=True, start_within=1)
    assert [bench.start_all(), bench.wait_until(1)] == ["", "stop"]


def test_a_refused_group_fails_even_on_an_idle_processor():
    bench = Bench(bus=(bus := Bus()))
    assert bench.scheduler.may_skip_queue(bench.make("a", group=1))
    bus.refusals[1] = OSError("it rests")
    assert not bench.scheduler.may_skip_queue(bench.make("a", group=1))
    bench.submit("a", group=1)
    bench.submit("b", group=2)
    assert bench.start_all() == "b"
    error = bench.jobs["a"].error
    assert isinstance(error, RecoveryError) and str(error).endswith("because it rests")


def test_with_a_supervisor_only_it_asks_for_recovery():
    bench = Bench(bus=Bus())
    bench.submit("a b c")
    bench.start_all()
    assert bench.end("a", State.WATCHDOG) == "b"
    bench.scheduler.set_needs_recovery(True)
    assert (bench.end("b"), bench.action("c")) == ("", RECOVER)
    bench.scheduler.set_needs_recovery(False)
    assert bench.start_all() == "c"


def test_a_group_that_blocks_after_each_job_costs_the_same_however_many_wait():
    bench = Bench(slots=9, bus=(bus := Bus(1)))
    bench.submit(" ".join(map(str, range(500))), group=1)
    for number in range(500):
        bus.blocked.clear()
        bench.scheduler.unblock(1)
        job = bench.scheduler.next_in(bench.scheduler.top)
        assert job.name == str(number)
        bus.blocked.add(1)
        bench.turns[job.name] = bench.scheduler.start(job, Task())
        bench.scheduler.publisher.publish(job, State.RUNNING)
        bench.end(job.name)
    assert bus.questions < 10 * 500


def test_a_nested_block_does_not_look_at_every_other_that_waits(monkeypatch):
    bench, names, looks = Bench(slots=inf), [str(number) for number in range(100)], []
    bench.submit(" ".join(names))
    bench.start_all()
    action_for = bench.scheduler.action_for
    monkeypatch.setattr(bench.scheduler, "action_for", lambda j: looks.append(j) or action_for(j))
    for name in names:
        bench.submit(f"block-{name}", inside=name, is_exclusive=True)
    started = [bench.start_all()]
    for name in names:
        started.append(bench.end(f"block-{name}") + bench.end(name))
    assert started == [*(f"block-{name}" for name in names), ""]
    assert len(looks) < 10 * len(names)


@pytest.mark.parametrize("seed", range(40))
def test_a_queue_agrees_with_a_plain_list(seed):
    def obstacle(job):
        return next((each for each in job.command if each in standing), None)

    def first_free():
        while queue.first is not None and obstacle(queue.first) is not None:
            queue.pass_over(queue.first, obstacle(queue.first))
        return queue.first

    def join():
        given = {"priority": rng.randrange(ranks), "key": rng.choice([None, None, None, 1, 2])}
        job = Job(rng.sample("wxyz", rng.randint(0, 2)), NO_OPTIONS.updated(given), 1, None, None)
        rival = next((j for j in model if j.options.key and j.options.key == given["key"]), None)
        takes_place = rival is not None and rival.options.rank == job.options.rank
        model.insert(model.index(rival) if takes_place else len(model), job)
        model.sort(key=lambda job: job.options.rank)
        assert queue.join(job) is rival
        if rival is not None:
            if rng.random() < 0.5:
                first_free()  # The scheduler looks while both are there.
            leave(rival)

    def leave(job):
        model.remove(job)
        queue.leave(job)

    rng, queue, model, standing = random.Random(seed), Queue(inf), [], set()
    ranks, growth = rng.choice([1, 3, 50]), rng.choice([0.35, 0.5])
    for _ in range(1000):
        if (dice := rng.random()) < growth:
            join()
        elif dice < 0.6 and model:
            leave(rng.choice(model))
        elif dice < 0.8 and (job := first_free()) is not None:
            leave(job)
        elif (each := rng.choice("wxyz")) in standing:
            standing.remove(each)
            queue.lift(each)
        else:
            standing.add(each)
        assert (list(queue), queue.size) == (model, len(model))
        if rng.random() < 0.7:
            assert first_free() is next((job for job in model if obstacle(job) is None), None)
    for job in list(model):
        leave(job)
    assert (queue.first, queue._by_key, queue._obstacles) == (None, {}, {})
    assert queue._lists == {None: []}
