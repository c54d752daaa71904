"""Rules of a state machine, as Hypothesis runs them."""

from functools import partial

import trio
from hypothesis import HealthCheck, settings, stateful
from hypothesis import strategies as st

from tests.benchmarks.harness import compare
from trio_commands.testing import TrioStateMachine, rule

rules_run = []


class Ours(TrioStateMachine):
    @rule(n=st.integers(0, 9))
    async def step(self, n):
        await trio.sleep(n)
        rules_run.append(n)


class Plain(stateful.RuleBasedStateMachine):
    @stateful.rule(n=st.integers(0, 9))
    def step(self, n):
        rules_run.append(n)


def run(machine, stopwatch, size):
    rules_run.clear()
    seeded = settings(
        max_examples=size // 50,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with stopwatch:
        stateful.run_state_machine_as_test(machine, settings=seeded)
    stopwatch.seconds *= size / len(rules_run)


def main():
    compare(
        "State machine rules", 2500, partial(run, Ours), {"plain Hypothesis": partial(run, Plain)}
    )
