"""`Visa` through pyvisa-py, against the tests' own VXI-11 server. All of it is in real time."""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress

import pytest
import trio
from pyvisa_py.highlevel import PyVisaLibrary

from tests.helpers import ROOT
from tests.scpi.vxi11 import CLEAR, CREATE_LINK, IDENTITY, READ, READ_STB, Smu
from trio_commands import CommandError, CommandTimeoutError, Halted, RecoveryError
from trio_commands.devices import ConnectionLost, DeviceState, FramingError
from trio_commands.scpi import Visa, _visa_thread, open_instrument
from trio_commands.testing import FakeDevice

pytestmark = pytest.mark.real_time
LONG = 30  # A watchdog that no test waits out.
SHORT = 0.05
POLLED_OR_NOT = pytest.mark.parametrize("status", ["mav", None])


@asynccontextmanager
async def opened(server, attributes=(), **options):
    visa = Visa(server.resource, "@py", **dict(attributes))
    options = {"watchdog": LONG, "recover_timeout": LONG, "gap": 0, **options}
    async with open_instrument(visa, **options) as smu:
        yield smu


@asynccontextmanager
async def interrupted(server, **options):
    """The block ends by cancellation, so that closing waits for no reply that is owed."""
    with trio.CancelScope() as scope:
        async with opened(server, **options) as smu:
            yield smu
            scope.cancel()
            await trio.lowlevel.checkpoint()


async def until(condition):
    with trio.fail_after(LONG):
        while not condition():
            await trio.sleep(0.002)


async def time_out(smu, query, **options):
    with pytest.raises(CommandTimeoutError):
        await smu.query(query, watchdog=SHORT, **options)


async def abandon(server, smu, query="SLOW?", watchdog=50):
    """Cancel a query once the instrument has it."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: smu.query(query, watchdog=watchdog))
        await until(lambda: server.received[-1] == query.encode())
        nursery.cancel_scope.cancel()


# Reading


@POLLED_OR_NOT
async def test_ordinary_use_reads_once_for_each_query_and_draws_no_error(status):
    samples = bytes(range(256)) * 400
    with Smu({b"CURV?": b"#6102400" + samples + b"\n"}, status=status) as server:
        async with opened(server, on_close="OUTP OFF") as smu:
            assert (smu.identity, smu.device.processor.name) == (IDENTITY, server.resource)
            await smu.write("OUTP ON")
            await smu.write_block("DATA", b"?\n" * 50_000)
            assert await smu.query_values("VOLT 1;ECHO? 1.5,2") == [1.5, 2]
            assert await smu.query_block("CURV?") == samples
            await smu.wait_until_complete(watchdog=float("inf"))
            await smu.device.send(b"BEEP")
        block = b"DATA #6100000" + b"?\n" * 50_000
        assert server.obeyed == [b"OUTP ON", block, b"VOLT 1", b"BEEP", b"OUTP OFF"]
        assert server.errors == [] and CLEAR not in server.calls
        await until(lambda: server.links == 0)


async def test_end_ends_a_reply_with_or_without_a_terminator():
    replies = {b"A?": b"1.5", b"B?": b"2.5\r\n", b"C?": b"#13ab\n", b"D?": b"#13ab\n\n"}
    with Smu(replies) as server:
        async with opened(server) as smu:
            assert [await smu.query("A?"), await smu.query("B?")] == ["1.5", "2.5"]
            assert [await smu.query_block("C?"), await smu.query_block("D?")] == [b"ab\n"] * 2


@pytest.mark.parametrize("reply", [b"#14abc", b"#41000abc\n", b"1\n2\n"])
async def test_a_reply_whose_bytes_do_not_end_at_end_is_an_error_and_spoils_no_other(reply):
    with Smu({b"ODD?": reply}) as server:
        async with opened(server, block_terminator=False) as smu:
            with pytest.raises(FramingError, match="several lines, or a block that is shorter"):
                await smu.query("ODD?")
            assert await smu.query("ECHO? next") == "next"


async def test_a_reply_may_end_anywhere_in_a_chunk():
    replies = {b"B%d?" % size: b"#2%02d%b\n" % (size, b"\n" * size) for size in range(20)}
    with Smu(replies) as server:
        async with opened(server, {"chunk_size": 8}) as smu:
            for size in range(20):
                assert await smu.query_block(f"B{size}?") == b"\n" * size
                assert await smu.query(f"ECHO? 1{'0' * size}") == str(10**size)
        assert server.errors == []


async def test_a_long_reply_is_whole_even_if_each_chunk_claims_end():
    """pyvisa-py's USB sessions report a reply in that way."""
    with Smu({b"DATA?": [b"1.5,2.5,-12", b"3.5\n"]}) as server:
        async with opened(server, {"chunk_size": 11}) as smu:
            assert await smu.query_values("DATA?") == [1.5, 2.5, -123.5]


@POLLED_OR_NOT
async def test_a_reply_that_pauses_is_never_read_in_slices(status):
    async def finish_later():
        await until(lambda: server.calls.count(READ) == reads + 2)
        await trio.sleep(0.15)
        server.finish()

    with Smu(status=status) as server:
        async with opened(server, watchdog=SHORT * 20) as smu, trio.open_nursery() as nursery:
            reads = server.calls.count(READ)
            nursery.start_soon(finish_later)
            assert await smu.query_values("TORN?", watchdog=LONG) == [-123.5]
            assert server.calls.count(READ) == reads + 2


@POLLED_OR_NOT
async def test_the_rest_of_a_reply_that_timed_out_answers_nothing(status):
    with Smu(status=status, can_clear=False, keeps_unread=True) as server:
        async with opened(server) as smu:
            await time_out(smu, "TORN?")
            await smu.write("BEEP", urgent=True)  # It ends only once the read has.
            server.finish()
            assert await smu.query("ECHO? next") == "next"


@pytest.mark.parametrize("status", ["mav", "deaf"])
async def test_while_a_query_is_slow_only_the_status_byte_is_read(status):
    async def finish_later():
        await until(lambda: len(server.calls) > start + 5)
        server.finish()

    with Smu(status=status) as server:
        async with opened(server) as smu, trio.open_nursery() as nursery:
            start = len(server.calls)
            nursery.start_soon(finish_later)
            assert await smu.query("SLOW?") == "slow"
            assert set(server.calls[start + 1 : -1]) == {READ_STB}


async def test_a_status_byte_that_never_shows_mav_is_not_relied_on(monkeypatch):
    monkeypatch.setattr(_visa_thread, "TRIAL_TIME", 0.02)
    with Smu(status="blank") as server:
        async with opened(server) as smu:
            assert READ_STB in server.calls
            server.calls.clear()
            assert await smu.query("ECHO? 1") == "1"
            assert READ_STB not in server.calls


@POLLED_OR_NOT
@pytest.mark.parametrize("can_clear", [True, False])
@pytest.mark.parametrize("keeps_unread", [True, False])
async def test_a_late_reply_answers_no_other_query(status, can_clear, keeps_unread):
    with Smu(status=status, can_clear=can_clear, keeps_unread=keeps_unread) as server:
        async with opened(server) as smu:
            await time_out(smu, "SLOW?")
            await until(lambda: b"SLOW?" in server.received)
            server.finish()
            assert [await smu.query(f"ECHO? {n}") for n in range(3)] == ["0", "1", "2"]


async def test_a_late_reply_that_comes_while_a_probe_waits_draws_no_further_read():
    async def finish_later():
        await trio.sleep(SHORT)
        server.finish()

    with Smu(status=None) as server:
        async with opened(server) as smu, trio.open_nursery() as nursery:
            await abandon(server, smu)
            nursery.start_soon(finish_later)
            assert await smu.query("ECHO? next") == "next"
        assert server.errors == [] and CLEAR not in server.calls


@POLLED_OR_NOT
async def test_replies_that_an_earlier_program_left_answer_nothing(status, caplog):
    with Smu({b"MANY?": [b"1\n", b"2\n", b"3\n"]}, status=status, keeps_unread=True) as server:
        async with opened(server) as smu:
            assert await smu.query("MANY?") == "1"
        async with opened(server) as smu:
            assert (smu.identity, await smu.query("ECHO? mine")) == (IDENTITY, "mine")
        assert server.errors == []


async def test_an_urgent_write_lets_a_quick_query_have_its_reply(monkeypatch):
    async def stop():
        await until(lambda: b"SLOW?" in server.received)
        nursery.start_soon(lambda: smu.write("OUTP OFF", urgent=True))
        polls = server.calls.count(READ_STB)
        await until(lambda: server.calls.count(READ_STB) > polls + 5)
        server.finish()

    monkeypatch.setattr(_visa_thread, "GRACE", LONG)
    with Smu() as server:
        async with opened(server) as smu, trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            assert await smu.query("SLOW?") == "slow"
        assert (server.obeyed, server.errors) == ([b"OUTP OFF"], [])
        assert CLEAR not in server.calls


# Device clear


async def test_a_slow_query_is_cleared_once_a_reply_has_confirmed_every_command():
    with Smu() as server:
        async with opened(server) as smu:
            await smu.write("OUTP ON")
            await smu.query("*OPC?")
            await abandon(server, smu)
            assert await smu.query("ECHO? next") == "next"
        assert (server.calls.count(CLEAR), server.errors) == (1, [])


async def test_an_urgent_write_ends_a_slow_query_when_that_is_safe():
    with Smu() as server:
        async with opened(server) as smu:
            await abandon(server, smu)
            await smu.write("OUTP OFF", urgent=True)
            assert server.obeyed == [b"OUTP OFF"]


@pytest.mark.parametrize("messages", [["VOLT 1", "SLOW?"], ["VOLT 1;SLOW?"]])
async def test_an_unread_command_is_never_cleared_away(messages):
    async def finish_after_the_probe():
        await until(lambda: server.received[-1] == b"*IDN?")
        server.finish()

    with Smu() as server:
        async with opened(server) as smu, trio.open_nursery() as nursery:
            for command in messages[:-1]:
                await smu.write(command)
            await abandon(server, smu, messages[-1])
            await smu.write("OUTP OFF", urgent=True)
            nursery.start_soon(finish_after_the_probe)
            assert await smu.query("ECHO? next") == "next"
        assert server.obeyed == [b"VOLT 1", b"OUTP OFF"] and CLEAR not in server.calls


async def test_a_reply_confirms_no_command_that_went_after_its_query():
    async def stop():
        await until(lambda: b"SLOW?" in server.received)
        await smu.write("OUTP OFF", urgent=True)
        server.finish()

    with Smu(keeps_unread=True) as server:
        async with opened(server) as smu, trio.open_nursery() as nursery:
            await smu.write("VOLT 1")
            nursery.start_soon(stop)
            assert await smu.query("SLOW?") == "slow"
            await time_out(smu, "TYPO?")
            assert await smu.query("ECHO? next") == "next"
        assert CLEAR not in server.calls


async def test_opening_clears_away_no_command_of_an_earlier_program(caplog):
    with Smu() as server:
        async with opened(server, recover_timeout=0.3) as smu:
            await smu.write("VOLT 1")
            await abandon(server, smu)
            await smu.write("OUTP OFF", urgent=True)
        probes = server.received.count(b"*IDN?")
        async with opened(server, recover_timeout=SHORT, wait=False) as smu:
            while server.received.count(b"*IDN?") < probes + 2:
                with pytest.raises(RecoveryError):
                    await smu.query("*OPC?")
            server.finish()
        assert server.obeyed == [b"VOLT 1", b"OUTP OFF"]


# on_close


async def test_on_close_clears_a_slow_query_before_its_first_write_only():
    async def slow_check(smu):
        await abandon(server, smu)
        await smu.write("BEEP")
        server.finish()

    with Smu() as server:
        async with interrupted(server, watchdog=1, on_close=["OUTP OFF", slow_check]) as smu:
            await smu.write("OUTP ON")
            await abandon(server, smu)
        assert server.obeyed == [b"OUTP ON", b"OUTP OFF", b"BEEP"]
        assert server.calls.count(CLEAR) == 1


@pytest.mark.long
async def test_a_query_of_on_close_is_answered_at_the_first_try_after_a_clear():
    async def switch_off(smu):
        await smu.write("OUTP OFF")
        await smu.wait_until_complete(watchdog=LONG)

    with Smu() as server:
        async with opened(server, on_close=switch_off) as smu, trio.open_nursery() as nursery:
            await smu.write("OUTP ON")
            await abandon(server, smu)
            nursery.start_soon(smu.query, "*OPC?")
            await until(lambda: server.received[-1] == b"*IDN?")  # The clear will destroy it.
            nursery.cancel_scope.cancel()
        assert (server.obeyed, server.errors) == ([b"OUTP ON", b"OUTP OFF"], [])


@pytest.mark.long
@pytest.mark.parametrize("on_close", ["OUTP OFF", lambda smu: smu.query("OUTP OFF;*OPC?")])
async def test_with_no_status_byte_on_close_waits_for_the_read_to_end(on_close, caplog):
    async def finish_later():
        await trio.sleep(4.5)  # Three tries of on_close would have timed out by now.
        server.finish()

    with Smu(status=None, can_clear=False) as server:
        async with trio.open_nursery() as nursery:
            async with interrupted(server, watchdog=1, on_close=on_close) as smu:
                await abandon(server, smu)
                nursery.start_soon(finish_later)
        assert server.obeyed == [b"OUTP OFF"]


@pytest.mark.long
async def test_on_close_gets_through_a_link_that_broke_during_a_slow_query(caplog):
    with Smu() as server:
        async with interrupted(server, watchdog=2, on_close="OUTP OFF") as smu:
            await smu.write("OUTP ON")
            await time_out(smu, "SLOW?")
            await until(lambda: b"SLOW?" in server.received)
            await smu.write("BEEP", urgent=True)
            server.hang_up()
            left_at = trio.current_time()
        assert server.obeyed == [b"OUTP ON", b"OUTP OFF"]
        assert trio.current_time() - left_at < LONG / 2  # No probe's read was in the way.


async def test_on_close_is_repeated_if_its_write_only_seemed_to_succeed(caplog):
    with Smu() as server:
        async with opened(server, on_close="OUTP OFF"):
            server.loses_a_write = True
        assert server.obeyed == [b"OUTP OFF"]


@pytest.mark.long
async def test_on_close_gets_through_a_link_that_the_instrument_has_ended(caplog):
    with Smu() as server:
        async with opened(server, on_close="OUTP OFF", close_within=9):
            server.end_links()
        assert server.obeyed == [b"OUTP OFF"]


async def test_on_close_is_not_joined_to_half_a_message(caplog):
    with Smu() as server:
        async with opened(server, on_close="OUTP OFF"):
            server.takes_bytes = 4
        assert server.obeyed == [b"OUTP OFF"]


AT_EXIT = """
import sys, pyvisa
from trio_commands import ProcessorThread
from trio_commands.scpi import Visa, open_instrument

thread = ProcessorThread(watchdog=30)
smu = thread.enter(open_instrument(Visa(sys.argv[1], "@py"), watchdog=30, on_close="OUTP OFF"))
manager = pyvisa.ResourceManager("@py")  # Its exit handler runs before the thread's.
thread.call(smu.write, "OUTP ON")
"""
UNTIL_SIGTERM = """
import sys, trio
from trio_commands.scpi import Visa, open_instrument

async def main():
    async with open_instrument(Visa(sys.argv[1], "@py"), watchdog=30, on_close="OUTP OFF") as smu:
        await smu.write("OUTP ON")
        await smu.query("SLOW?", watchdog=500)

trio.run(main)
"""


def start(program, server):
    command = [sys.executable, "-W", "error", "-c", program, server.resource]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def test_on_close_runs_at_the_exit_of_the_interpreter():
    with Smu() as server, start(AT_EXIT, server) as child:
        assert (child.communicate(timeout=60)[1], child.returncode) == ("", 0)
        assert server.obeyed == [b"OUTP ON", b"OUTP OFF"]


@pytest.mark.long
@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
async def test_on_close_runs_after_sigterm_in_a_slow_query():
    with Smu() as server, start(UNTIL_SIGTERM, server) as child:
        try:
            await until(lambda: b"SLOW?" in server.received)
        finally:
            child.terminate()
        assert child.wait(60) == -signal.SIGTERM
        assert server.obeyed == [b"OUTP ON", b"OUTP OFF"]


# Restarts


@POLLED_OR_NOT
@pytest.mark.parametrize("call", ["write", "query"])
async def test_a_power_cycle_is_a_lost_connection_and_then_a_halt(status, call, caplog):
    with Smu(status=status) as server:
        async with opened(server) as smu:
            await smu.write("OUTP ON")
            server.power_cycle()
            with pytest.raises(ConnectionLost, match="the connection was lost"):
                await getattr(smu, call)("VOLT 1" if call == "write" else "ECHO? 0")
            await smu.device.wait_for(DeviceState.READY)
            with pytest.raises(Halted, match="may have restarted"):
                await smu.query("ECHO? 0")
            smu.device.processor.clear_halt()
            assert await smu.query("ECHO? 1") == "1"


@POLLED_OR_NOT
async def test_after_a_power_cycle_in_a_slow_query_on_connect_runs_again(status, caplog):
    async def cut_the_power():
        await until(lambda: b"SLOW?" in server.received)
        server.power_cycle()

    with Smu(status=status) as server:
        async with opened(server, on_connect="VOLT 1") as smu, trio.open_nursery() as nursery:
            nursery.start_soon(cut_the_power)
            with pytest.raises(ConnectionLost):
                await smu.query("SLOW?")
            assert await smu.query("ECHO? next") == "next"
        assert server.obeyed == [b"VOLT 1"] * 2


async def test_a_new_connection_waits_for_the_read_of_the_old_one():
    with Smu(status=None) as server:
        async with opened(server) as smu:
            await abandon(server, smu)
            smu.device.reconnect()
            await trio.sleep(0.3)
            assert server.calls.count(CREATE_LINK) == 1
            server.finish()
            assert await smu.query("ECHO? next") == "next"
        assert server.calls.count(CREATE_LINK) == 2


async def test_a_recording_can_be_replayed_with_no_visa(tmp_path):
    with Smu({b"BARE?": b"1.5"}) as server:
        async with opened(server, record=tmp_path / "smu.jsonl") as smu:
            await smu.write("OUTP ON")
            assert await smu.query_values("BARE?") == [1.5]
    async with open_instrument(FakeDevice.replaying(tmp_path / "smu.jsonl").connect) as smu:
        await smu.write("OUTP ON")
        assert (smu.identity, await smu.query_values("BARE?")) == (IDENTITY, [1.5])


# All of it at once


@pytest.mark.long
@POLLED_OR_NOT
@pytest.mark.parametrize("can_clear", [True, False])
@pytest.mark.parametrize("keeps_unread", [True, False])
async def test_in_a_crowd_no_answer_is_wrong_and_no_command_is_lost(
    status, can_clear, keeps_unread, monkeypatch, caplog
):
    async def call_once():
        number = str(next(numbers))
        options = {"urgent": chance.random() < 0.1, "watchdog": chance.choice([0.005, 0.05])}
        answers = {f"ECHO? {number}": number, "SLOW?": "slow", "TORN?": "-123.5", "TYPO?": None}
        answers |= {"*IDN?": IDENTITY, f"VOLT {number};ECHO? {number}": number}
        with suppress(CommandError), trio.move_on_after(chance.choice([0.002, 0.02, 1, 1])):
            if chance.random() < 0.2:
                return await smu.write(f"VOLT {number}", **options)
            [query] = chance.choices(list(answers), [12, 1, 1, 1, 1, 2])
            assert await smu.query(query, **options) == answers[query]
            answered.append(query)

    async def keep_calling():
        while len(answered) < 200:
            await call_once()
            await trio.sleep(chance.random() / 100)

    async def keep_finishing():
        while True:
            await trio.sleep(chance.random() / 20)
            server.finish()

    monkeypatch.setattr(_visa_thread, "GRACE", 0.002)
    chance, numbers, answered = random.Random(1), itertools.count(), []
    with Smu(status=status, can_clear=can_clear, keeps_unread=keeps_unread) as server:
        async with trio.open_nursery() as background:
            background.start_soon(keep_finishing)
            async with opened(server, recover_timeout=0.5) as smu, trio.open_nursery() as callers:
                for _ in range(3):
                    callers.start_soon(keep_calling)
            background.cancel_scope.cancel()
        for _ in server.received:
            server.finish()
        sent = [message.split(b";")[0] for message in server.received if b"VOLT" in message]
        assert server.obeyed == sent
        assert (CLEAR in server.calls, server.calls.count(CREATE_LINK)) == (True, 1)


async def test_every_call_to_pyvisa_is_made_on_one_thread_that_is_not_trios(monkeypatch):
    def watched(real):
        return lambda *args, **named: (threads.add(threading.get_ident()), real(*args, **named))[1]

    threads = set()
    for name in ("open", "write", "read", "read_stb", "clear", "close"):
        monkeypatch.setattr(PyVisaLibrary, name, watched(getattr(PyVisaLibrary, name)))
    with Smu() as server:
        async with opened(server, on_close="OUTP OFF") as smu:
            await time_out(smu, "SLOW?")
            assert await smu.query("ECHO? 1") == "1"
    assert len(threads) == 1 and threading.get_ident() not in threads
