import pytest

from trio_commands.devices import Delimited
from trio_commands.testing import FakeDevice


@pytest.fixture
def wire():
    """Answers `a` with `re a`, `a,b` with two frames, and `!a` with nothing."""

    def respond(request):
        return None if request.startswith(b"!") else [b"re " + part for part in request.split(b",")]

    return FakeDevice(respond, Delimited(b"\n"))
