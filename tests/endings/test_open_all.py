from contextlib import asynccontextmanager, suppress

import pytest
import trio

from tests.devices.wires import LINES, echoing, fake_device, takes
from tests.helpers import fail
from trio_commands import CommandTimeoutError, open_all
from trio_commands.testing import FakeDevice


@pytest.fixture
def thing(log):
    @asynccontextmanager
    async def thing(name, opens_in=0, closes_in=0, at_open=None, at_close=None):
        await (fail(at_open, opens_in) if at_open else trio.sleep(opens_in))
        try:
            yield name
            log(f"{name} left")
        except BaseException as error:
            log(f"{name} saw {type(error).__name__}")
            raise
        finally:
            with trio.CancelScope(shield=True):
                await (fail(at_close, closes_in) if at_close else trio.sleep(closes_in))

    return thing


async def test_they_open_and_close_side_by_side(thing, log):
    with takes(2 + 4):
        async with open_all(thing("a", 2, 3), thing("b", 1, 4)) as values:
            log(values)
    assert log[0] == (("a", "b"), 2) and sorted(log[1:]) == [("a left", 2), ("b left", 2)]


async def test_with_none_it_is_still_a_checkpoint():
    with trio.testing.assert_checkpoints():
        async with open_all() as values:
            assert values == ()


@pytest.mark.usefixtures("caplog")
async def test_a_dead_device_does_not_delay_the_heater(log):
    dead = FakeDevice(lambda _: None, LINES)
    heater = FakeDevice(lambda request: log(request) or echoing(request), LINES)
    devices = [fake_device(w, gap=0, on_close=lambda d: d.request(b"0")) for w in (heater, dead)]
    with pytest.raises(CommandTimeoutError):
        async with open_all(*devices):
            pass
    assert log == [(b"0", 0)]


@pytest.mark.parametrize("error", [ValueError(), KeyboardInterrupt(), SystemExit()])
async def test_each_is_told_of_the_bodys_error_and_none_can_suppress_it(thing, log, error):
    @asynccontextmanager
    async def suppressor():
        with suppress(BaseException):
            yield

    with pytest.raises(type(error)) as caught:
        async with open_all(thing("a"), suppressor(), thing("b")):
            raise error
    assert caught.value is error
    assert sorted(log.names) == [f"{name} saw {type(error).__name__}" for name in "ab"]


async def test_a_cancelled_body_unwinds_before_any_is_left(thing, log):
    with trio.move_on_after(1) as scope:
        async with open_all(thing("a")):
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(2)
    assert scope.cancelled_caught and log == [("a saw Cancelled", 3)]


async def test_if_one_fails_to_open_the_others_are_cancelled_or_closed(thing, log):
    with takes(2), pytest.raises(ValueError):
        async with open_all(thing("a", 1), thing("b", 2, at_open=ValueError()), thing("c", 3)):
            log("body")
    assert log == [("a saw Cancelled", 2)]


async def test_opening_can_be_cancelled(thing, log):
    with takes(2), trio.move_on_after(2):
        async with open_all(thing("a", 1), thing("b", 3)):
            log("body")
    assert log == [("a saw Cancelled", 2)]


async def test_several_errors_come_in_a_group(thing):
    errors = ValueError(), KeyError(), OSError()
    with pytest.raises(ExceptionGroup) as caught:
        async with open_all(thing("a", 0, 1, None, errors[1]), thing("b", 0, 2, None, errors[2])):
            raise errors[0]
    assert caught.value.exceptions == errors


@asynccontextmanager
async def crashes_after(seconds, error):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fail, error, seconds)
        yield


async def test_one_that_crashes_cancels_the_body(thing, log):
    with takes(1), pytest.raises(ExceptionGroup) as caught:
        async with open_all(thing("a"), crashes_after(1, error := ValueError())):
            await trio.sleep_forever()
    assert caught.value.exceptions == (error,) and log == [("a saw Cancelled", 1)]


async def test_the_bodys_error_comes_out_bare_though_a_nursery_has_wrapped_it():
    with pytest.raises(KeyError):
        async with open_all(crashes_after(1, ValueError())):
            raise KeyError


@asynccontextmanager
async def ends_after(seconds):
    with trio.move_on_after(seconds):
        yield


async def test_one_that_ends_by_itself_ends_the_block_as_it_would_alone(thing):
    with takes(1):
        async with open_all(thing("a"), ends_after(1)):
            await trio.sleep_forever()


async def test_one_that_ends_before_the_rest_have_opened_is_a_clear_error(thing):
    with takes(1), pytest.raises(RuntimeError, match="before the others had opened"):
        async with open_all(thing("a", 2), ends_after(1)):
            pass


def test_what_is_no_manager_is_refused():
    with pytest.raises(TypeError, match="async context managers"):
        open_all([ends_after(1)])
