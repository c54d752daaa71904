from contextlib import contextmanager

import pytest
import trio

import uds
from simulators import doip_server
from simulators.doip_ecu import DoipEcu, diagnostic, packet
from tests.examples.helpers import check_answers, for_any_run_of
from trio_commands import CommandTimeoutError
from trio_commands.devices import DeviceState
from trio_commands.testing import Delay, Drop, FakeDevice, Noise, faults
from uds import NegativeResponse, NotDelivered, open_ecu

SESSION, ERASE, ERASED = b"\x10\x02", b"\x31\x01\xff\x00", b"\x71\x01\xff\x00"
READ, VALUE = b"\x22\x00\x01", b"\x62\x00\x01\x00\x01"
UNREACHABLE = packet(0x8003, b"\x10\x01\x0e\x00\x06")


def slow_ecu():
    hardware = DoipEcu(erase_time=76)
    hardware.p2_star, hardware.pending_every = 20, 19
    return hardware


@contextmanager
def takes(seconds):
    start = trio.current_time()
    yield
    assert trio.current_time() - start == pytest.approx(seconds)


async def test_the_demo(capsys):
    await uds.main()
    assert capsys.readouterr().out.splitlines() == [
        "programming session: 50 02 00 32 01 f4",
        "erased: 71 01 ff 00",
    ]


async def test_keep_alives_go_out_during_a_long_erase():
    wire = DoipEcu(erase_time=11).wire
    async with open_ecu(wire.connect, 0x1001) as ecu, trio.open_nursery() as nursery:
        nursery.start_soon(ecu.keep_alive)
        assert await ecu.request(ERASE) == ERASED
        nursery.cancel_scope.cancel()
    assert wire.received.count(bytes.fromhex("02fd 8001 00000006 0e00 1001 3e80")) == 5


async def test_keep_alives_go_out_while_a_reply_is_owed_but_not_before_routing(caplog):
    wire = DoipEcu().wire
    async with open_ecu(wire.connect, 0x1001) as ecu, trio.open_nursery() as nursery:
        nursery.start_soon(ecu.keep_alive)
        wire.inject(Drop())
        with pytest.raises(CommandTimeoutError):
            await ecu.request(READ)
        await trio.sleep(1.5)
        assert wire.received[-1].endswith(uds.TESTER_PRESENT)
        wire.received.clear()
        ecu.device.reconnect()
        await trio.sleep(5)
        nursery.cancel_scope.cancel()
    assert [uds.kind_of(frame) for frame in wire.received] == [uds.ROUTING_REQUEST, uds.DIAGNOSTIC]


async def test_pending_cannot_go_on_for_ever(caplog):
    async with open_ecu(DoipEcu(erase_time=1000).wire.connect, 0x1001) as ecu:
        with pytest.raises(CommandTimeoutError):
            await ecu.request(ERASE, time_limit=20)
        assert trio.current_time() == pytest.approx(20, abs=0.1)


async def test_a_refused_keep_alive_is_logged_and_answers_no_request(caplog):
    hardware = DoipEcu()
    hardware.refuses_keep_alives = True
    async with open_ecu(hardware.wire.connect, 0x1001) as ecu, trio.open_nursery() as nursery:
        nursery.start_soon(ecu.keep_alive)
        hardware.wire.inject(Noise(diagnostic(b"\x7f\x3e\x22")))
        assert await ecu.request(ERASE) == ERASED
        await trio.sleep(0.1)
        nursery.cancel_scope.cancel()
    assert [message[-8:] for message in caplog.messages] == ["7f 3e 22"] * 2


async def test_a_late_reply_answers_no_other_request(caplog):
    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        wire.inject(Delay(1.5))
        with pytest.raises(CommandTimeoutError):
            await ecu.request(b"\x22\xf1\x90")
        assert await ecu.request(READ) == VALUE


@pytest.mark.parametrize(
    "frame",
    [
        diagnostic(b"\x62\x00\x01no", source=b"\x10\x02"),
        diagnostic(b"\x7f\x22\x31", source=b"\x10\x02"),
        diagnostic(b"\x62\x00\x01no", target=b"\x0e\x80"),
        diagnostic(b"\x50\x01"),
        diagnostic(READ),
        diagnostic(b"\x7f\x22"),
        diagnostic(b""),
    ],
    ids=["other ECU", "its refusal", "other tester", "other service", "request", "cut", "empty"],
)
async def test_only_our_ecus_response_to_our_service_is_the_reply(frame):
    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        wire.inject(Noise(frame))
        assert await ecu.request(READ) == VALUE
        assert await ecu.device.events.receive() == frame


async def test_tester_present_is_answered():
    async with open_ecu(DoipEcu().wire.connect, 0x1001) as ecu:
        assert await ecu.request(b"\x3e\x00") == b"\x7e\x00"


async def test_a_suppressed_response_is_not_waited_for():
    async with open_ecu(DoipEcu().wire.connect, 0x1001) as ecu:
        with takes(0):
            assert await ecu.request(b"\x10\x83") == b""
        assert await ecu.request(b"\x22\xf1\x90") == b"\x62\xf1\x90\xf1\x90"  # No sub-function.


@pytest.mark.parametrize("delay", [0, 0.2])
async def test_the_refusal_of_a_suppressed_request_is_an_event_and_answers_no_other(delay):
    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        wire.inject(Delay(delay))
        await ecu.request(b"\x10\xff")
        assert (await ecu.request(SESSION)).startswith(b"\x50\x02")
        assert await ecu.device.events.receive() == diagnostic(b"\x7f\x10\x12")


@pytest.mark.parametrize("how", ["suppressed", "cancelled"])
async def test_a_service_is_refused_while_a_request_that_nobody_waits_for_is_pending(how, caplog):
    async with open_ecu((hardware := slow_ecu()).wire.connect, 0x1001) as ecu:
        await ecu.request(SESSION)
        if how == "suppressed":
            await ecu.request(b"\x31\x81\xff\x00")
        else:
            with trio.move_on_after(0.1):  # Before the first "pending" has come.
                hardware.reaction_time = 0.2
                await ecu.request(ERASE)
        with pytest.raises(NotDelivered, match="still pending"):
            await ecu.request(ERASE)
        await trio.sleep(100)
        assert await ecu.request(ERASE) == ERASED


async def test_a_longer_p2_star_is_honoured_by_the_watchdog_and_the_time_limit():
    async with open_ecu(slow_ecu().wire.connect, 0x1001) as ecu:
        await ecu.request(SESSION)
        with takes(76):
            assert await ecu.request(ERASE) == ERASED


async def test_p2_star_is_five_seconds_until_a_session_says_otherwise(caplog):
    async with open_ecu(slow_ecu().wire.connect, 0x1001) as ecu:
        with takes(5.2), pytest.raises(CommandTimeoutError):
            await ecu.request(ERASE)


async def test_a_longer_p2_is_honoured():
    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        wire.emit(diagnostic(b"\x50\x03" + (3000).to_bytes(2) + (500).to_bytes(2)))
        await ecu.device.events.receive()
        wire.inject(Delay(3))
        assert await ecu.request(READ) == VALUE


@pytest.mark.parametrize(
    ("address", "message", "code"),
    [(0x2002, READ, "0x03"), (0x2002, b"\x10\x83", "0x03"), (0x1001, b"\x36" * 5000, "0x04")],
    ids=["unknown ECU", "suppressed", "too long"],
)
async def test_a_nack_is_an_error_at_once_and_leaves_nothing_owed(address, message, code):
    async with open_ecu(DoipEcu().wire.connect, address) as ecu:
        with takes(0), pytest.raises(NotDelivered, match=f"refused the message.*{code}"):
            await ecu.request(message)
        assert ecu.device.state is DeviceState.READY


async def test_a_nack_that_follows_our_ack_is_not_ours(caplog):
    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        wire.inject(Noise(UNREACHABLE))
        assert await ecu.request(READ) == VALUE


async def test_a_nack_that_may_be_a_keep_alives_leaves_the_response_owed(caplog):
    def nack_first(frame):
        wire.emit = emit
        emit(UNREACHABLE + frame)

    wire = DoipEcu().wire
    async with open_ecu(wire.connect, 0x1001) as ecu, trio.open_nursery() as nursery:
        nursery.start_soon(ecu.keep_alive)
        await trio.sleep(2.01)
        emit, wire.emit = wire.emit, nack_first
        wire.inject(Delay(0.5))
        with takes(0), pytest.raises(NotDelivered):
            await ecu.request(b"\x22\xf1\x90")
        assert await ecu.request(READ) == VALUE
        nursery.cancel_scope.cancel()


async def test_a_gateway_that_refuses_our_header_fails_the_opening():
    gateway = FakeDevice(lambda frame: packet(0x0000, b"\x00"), uds.DOIP)
    with pytest.raises(ConnectionRefusedError, match="refused the header"):
        async with open_ecu(gateway.connect, 0x1001):
            pass


async def test_an_empty_message_is_refused():
    async with open_ecu(DoipEcu().wire.connect, 0x1001) as ecu:
        with pytest.raises(ValueError, match="must start with a service"):
            await ecu.request(b"")


@pytest.mark.real_time
async def test_against_doip_server():
    async with doip_server() as connect:
        async with open_ecu(connect, 0x1001, watchdog=30) as ecu:
            assert await ecu.request(b"\x3e\x00") == b"\x7e\x00"
            assert await ecu.request(b"\x10\x83") == b""
            assert await ecu.request(b"\x10\x03") == bytes.fromhex("50 03 0032 07d0")
            assert ecu.timing.p2_star == 20.2
            assert await ecu.request(b"\x22\xf1\x8c") == b"\x62\xf1\x8c42"
            with pytest.raises(NegativeResponse, match="0x22"):
                await ecu.request(b"\x27\x01")
        async with open_ecu(connect, 0x2002, watchdog=30) as ecu:
            with pytest.raises(NotDelivered, match="0x03"):
                await ecu.request(b"\x3e\x00")


async def test_a_negative_response_is_raised():
    async with open_ecu(DoipEcu().wire.connect, 0x1001) as ecu:
        with pytest.raises(NegativeResponse) as caught:
            await ecu.request(b"\x85\x01")
    assert caught.value.code == 0x11


async def test_an_alive_check_is_answered():
    wire = DoipEcu().wire
    async with open_ecu(wire.connect, 0x1001) as ecu:
        wire.emit(packet(0x0007, b""))
        with trio.move_on_after(0.1):
            await ecu.keep_alive()
    assert wire.received[-1] == packet(0x0008, b"\x0e\x00")


async def test_denied_routing_is_raised():
    hardware = DoipEcu()
    hardware.routing_code = 0x06
    with pytest.raises(ConnectionRefusedError, match="0x06"):
        async with open_ecu(hardware.wire.connect, 0x1001):
            pass


@for_any_run_of(faults(max_seconds=4))
async def test_no_fault_gives_a_wrong_answer(faults):
    async def is_right(number):
        identifier = number.to_bytes(2)
        return await ecu.request(b"\x22" + identifier) == b"\x62" + identifier * 2

    async with open_ecu((wire := DoipEcu().wire).connect, 0x1001) as ecu:
        await check_answers(wire, faults, is_right)
