"""The suite's own deadline, without which a hang in virtual time would stop the whole run."""

import gc
from math import inf

import pytest
import trio
from trio.testing import MockClock

from tests.deadline import run_with_deadline


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(inf, "deadlock"), (1, "still running"), (0, "still running")]
)
def test_a_hang_fails_and_says_where_even_behind_a_shield(seconds, verdict):
    async def hang():
        with trio.CancelScope(shield=True):
            while True:
                await trio.sleep(seconds)

    limits = {"longest_idle": 0.01} if seconds == inf else {"longest_run": 0.01}
    with pytest.raises(pytest.fail.Exception, match=rf"(?s){verdict}.*test_deadline\.py:\d+"):
        run_with_deadline(hang, MockClock(autojump_threshold=0), **limits)
    gc.collect()  # What the run left behind must raise nothing.
