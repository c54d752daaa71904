"""Fixtures for pytest-trio. Loaded by every pytest, so nothing optional is imported up front."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from trio_commands import CommandProcessor
    from trio_commands.tracing import Timeline

_TIMELINE: pytest.StashKey[Timeline] = pytest.StashKey()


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

    timeline = request.node.stash[_TIMELINE] = Timeline()
    with timeline.record(command_processor):
        yield timeline


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and _TIMELINE in item.stash:
        report.sections.append(("command timeline", str(item.stash[_TIMELINE])))
    return report
