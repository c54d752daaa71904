"""Fixtures for pytest-trio. Loaded by every pytest, so nothing optional is imported up front."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import pytest

if TYPE_CHECKING:
    from trio_commands import CommandProcessor
    from trio_commands.tracing import Timeline

_timelines: WeakKeyDictionary[object, Timeline] = WeakKeyDictionary()


@pytest.fixture
async def command_processor() -> AsyncIterator[CommandProcessor]:
    """A processor with a 10 s watchdog, whose invariants are checked. Leftovers are cancelled."""
    from trio_commands import open_processor
    from trio_commands.testing import check_invariants

    async with open_processor(watchdog=10) as processor:
        with check_invariants(processor):
            yield processor
            processor.cancel_all()
            await processor.wait_idle()


@pytest.fixture
async def command_timeline(
    command_processor: CommandProcessor, request: pytest.FixtureRequest
) -> AsyncIterator[Timeline]:
    """A timeline of `command_processor` and of the test's chains, shown if the test fails."""
    from trio_commands.tracing import Timeline

    timeline = _timelines[request.node] = Timeline()
    with timeline.record(command_processor):
        yield timeline


@pytest.hookimpl(hookwrapper=True)  # The old style, which every pytest knows.
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and item in _timelines:
        report.sections.append(("command timeline", str(_timelines[item])))
