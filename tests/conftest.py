import inspect
import logging

import pytest
import trio
from hypothesis import HealthCheck, settings
from trio.testing import MockClock

from tests.deadline import run_with_deadline

_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_PATIENT)
settings.register_profile("long", derandomize=False, max_examples=4_000, **_PATIENT)
settings.load_profile("quick")


def run_in_virtual_time(test, *, clock, instruments):
    return run_with_deadline(test, clock or MockClock(autojump_threshold=0), instruments)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if inspect.iscoroutinefunction(item.obj) and not item.get_closest_marker("real_time"):
            item.add_marker(pytest.mark.trio(run=run_in_virtual_time))


@pytest.fixture
def clock(autojump_clock):
    return autojump_clock


@pytest.fixture(autouse=True)
def nothing_logged_unexpectedly(request):
    """A test that does not ask for `caplog` must log no warning and no error."""
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger("trio_commands").addHandler(handler)
    yield
    logging.getLogger("trio_commands").removeHandler(handler)
    if "caplog" not in request.fixturenames:
        assert [record.getMessage() for record in records] == []


@pytest.fixture
def log():
    return Log()


class Log(list):
    """What happened, and when."""

    def __call__(self, what):
        self.append((what, trio.current_time()))

    @property
    def names(self):
        return [what for what, _ in self]

    async def work(self, name, seconds=0):
        self(name)
        await trio.sleep(seconds)
        return name
