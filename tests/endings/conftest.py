import pytest

from tests.endings.bench import open_bench


@pytest.fixture
def bench():
    with open_bench() as bench:
        yield bench
