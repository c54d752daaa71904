"""The tests in `testing.md` pass or fail as the page says, and its stories are real."""

import re
from functools import partial

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.helpers import ROOT
from trio_commands.testing import explore

PAGE = (ROOT / "docs" / "testing.md").read_text(encoding="utf-8")
CODE = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
SITE_STORY, PUMP_STORY, MACHINE_STEPS = re.findall(r"```pytb\n(.*?)\n```", PAGE, re.S)


def names_from(code, **options):
    exec(compile(code, "test_site.py", "exec"), names := {"__name__": "test_site"})
    names["explore"] = partial(explore, **{"seed": 0, "runs": 100} | options)
    return names


def stories_of(test, code):
    """Several stories may be equally small, and the seed decides which of them is told."""
    for seed in range(40):
        with pytest.raises(AssertionError) as caught:
            names_from(code, seed=seed)[test]()
        yield "\n".join(["AssertionError", *caught.value.__notes__])


def test_the_command_fails_with_the_story_that_is_shown():
    assert SITE_STORY in stories_of("test_the_command_leaves_the_site_online", CODE)


def test_a_shield_mends_the_command():
    cleanup = "await site.set_online(True)"
    mended = CODE.replace(cleanup, f"with trio.CancelScope(shield=True): {cleanup}")
    names_from(mended)["test_the_command_leaves_the_site_online"]()


def test_the_chain_passes():
    names_from(CODE)["test_the_chain_leaves_the_site_online"]()
    names_from(CODE)["test_no_cancellation_leaves_the_site_offline"]()


def test_the_modbus_program_passes(caplog):
    names_from(CODE)["test_the_level_is_right_and_the_pump_ends_off"]()


def test_without_on_close_it_fails_with_the_story_that_is_shown(caplog):
    read = "await bus.unit(1).read_holding_registers(LEVEL, 1)"
    naive = CODE.replace(", on_close=stop_the_pump", "").replace(
        f"return {read}", f"return ({read}, await stop_the_pump(bus))[0]"
    )
    naive = naive.replace("trial.cancellable(), ", "")  # The page shows a story with a fault.
    without_times_or_ids = partial(re.sub, r"\S+ s\b|.. ..(?= 00 00 00 06)", "")
    stories = stories_of("test_the_level_is_right_and_the_pump_ends_off", naive)
    assert without_times_or_ids(PUMP_STORY) in map(without_times_or_ids, stories)


def test_the_state_machine_shrinks_to_the_steps_that_are_shown():
    quick = settings(settings.get_profile("quick"), phases=[Phase.generate, Phase.shrink])
    with pytest.raises(AssertionError, match="wrong answer") as caught:
        run_state_machine_as_test(names_from(CODE)["NaiveDriver"], settings=quick)
    steps = partial(re.findall, r"^state\.ask.*", flags=re.M)
    assert steps("\n".join(caught.value.__notes__)) == steps(MACHINE_STEPS)
