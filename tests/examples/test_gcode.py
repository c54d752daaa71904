from contextlib import asynccontextmanager

import pytest
import trio

import gcode
from gcode import WINDOW, GrblError, open_grbl
from simulators.grbl import grbl_board
from trio_commands import CommandCancelled, CommandTimeoutError, Halted
from trio_commands.devices import ConnectionLost, DeviceState
from trio_commands.testing import cancel_everywhere

MOVES = [f"G0 X{x}" for x in range(1, 101)]


@asynccontextmanager
async def machine():
    async with grbl_board() as board, open_grbl(board.connect) as grbl:
        yield board, grbl


async def after(seconds, action):
    await trio.sleep(seconds)
    await action()


async def has_stopped(board):
    position = board.position
    await trio.sleep(10)
    return board.position == position


async def test_the_demo(capsys):
    await gcode.main()
    *reports, last = capsys.readouterr().out.splitlines()
    assert last == "arrived at 40"
    assert len(reports) >= 10 and all(report.startswith("<") for report in reports)


async def test_the_window_is_kept_full_and_never_overflows():
    async with machine() as (board, grbl):
        await grbl.run(MOVES)
        assert board.position == 100
    assert WINDOW - len("G0X100\n") < board.most_buffered <= WINDOW


async def test_a_line_that_writes_the_eeprom_travels_alone():
    async with machine() as (board, grbl):
        await grbl.run(["G0 X1", "G10 L20 P1 X0", "G0 X2"])
    assert board.most_buffered == len("G10L20P1X0\n")


async def test_real_time_commands_in_a_program_are_never_sent():
    async with machine() as (board, grbl):
        await grbl.run(["G0 X1 (careful!)", "", "; why?"])
        with pytest.raises(ValueError, match="real-time"):
            await grbl.run(["G0 X2", "!"])
        assert b"".join(board.wire.received) == b"G0X1\nG4P0\n"


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("G0 X1.".ljust(81, "0"), "too long"),
        ("G0 X1.".ljust(127, "0"), "too long"),
        ("G0 X1 \N{DEGREE SIGN}", "non-ASCII"),
        ("G0 X#1", "not G-code"),
        ("G0 X", "not G-code"),
        ("% start", "not G-code"),
        ("$J X1", "not G-code"),
    ],
)
async def test_a_line_that_grbl_cannot_read_is_refused_before_anything_moves(line, why):
    async with machine() as (board, grbl):
        with pytest.raises(ValueError, match=why):
            await grbl.run([*MOVES, line])
        assert board.wire.received == []
        await grbl.run(["G0 X1.".ljust(80, "0") + " (Only the 79 characters of code count.)"])
        assert board.position == 1


async def test_the_fake_refuses_what_grbl_refuses():
    async with machine() as (_, grbl):
        lines = [b"G0X1.".ljust(80, b"0"), b"%", b"$J=X9", b"$J=X9F100", b"G4P0", b"$#"]
        replies = [await grbl.device.request(line) for line in lines]
    assert replies == [b"error:11", b"error:1", b"error:22", b"ok", b"error:9", b"error:8"]


@pytest.mark.parametrize("shape", [str, lambda text: [text], lambda text: text.splitlines(True)])
async def test_a_file_is_read_as_grbl_would_read_it(shape):
    async with machine() as (board, grbl):
        await grbl.run(shape("%\r\n/g0 x1 (40 \N{DEGREE SIGN}C!\r\nX2 ; why?\rX3\n% (end)\n\x1a"))
        assert b"".join(board.wire.received) == b"G0X1\nX2\nX3\nG4P0\n"


async def test_a_jog_returns_once_the_machine_is_at_rest():
    async with machine() as (board, grbl):
        await grbl.run(f"$J=X{x} F100" for x in range(1, 31))
        assert (board.position, board.state) == (30, "Idle")
        assert trio.current_time() == pytest.approx(1.5, abs=0.11)
        assert grbl.device.state is DeviceState.READY


async def test_moves_jogs_and_system_commands_can_follow_each_other():
    async with machine() as (board, grbl):
        await grbl.run([*MOVES[:5], "$J=X6 F100", "G0 X7", "$H", "$J=X8 F100", "$#", "G0 X9"])
        assert (board.position, board.state) == (9, "Idle")
        assert grbl.device.state is DeviceState.READY


async def test_system_commands_work_on_a_board_that_waits_to_be_homed():
    async with machine() as (board, grbl):
        board.is_locked = True
        await grbl.run(["$$"])
        await grbl.run(["$H", "G0 X7"])
        assert board.position == 7


async def test_an_alarm_during_a_jog_is_raised_at_once(caplog):
    async with machine() as (_, grbl):
        with pytest.raises(GrblError, match="ALARM:1 during a jog"):
            await grbl.run(["$J=X1 F100", "$J=X2 F100", "$J=X999 F100"])
        assert trio.current_time() == pytest.approx(0.15, abs=0.051)


async def test_a_jog_that_outlasts_the_longest_wait_is_stopped(caplog):
    async with machine() as (board, grbl):
        with pytest.raises(CommandTimeoutError):
            await grbl.run([f"$J=X{x} F100" for x in range(1, 16)], longest_wait=0.32)
        assert await has_stopped(board) and board.position < 15


async def test_an_emergency_stop_holds_until_it_is_unlocked(caplog):
    async with machine() as (board, grbl), trio.open_nursery() as nursery:
        nursery.start_soon(after, 1.01, grbl.emergency_stop)
        with pytest.raises(Halted, match="emergency stop"):
            await grbl.run(MOVES)
        assert await has_stopped(board) and board.position == 20
        with pytest.raises(Halted):
            await grbl.run(MOVES)
        await trio.sleep(0.1)
        await grbl.unlock()
        await grbl.run(MOVES)
        assert board.position == 100


@pytest.mark.parametrize(
    ("line", "error", "position"),
    [("G5", "error:20 at G5", 15), ("G1 X31", "error:22", 15), ("G0 X999", "ALARM:1", 30)],
)
async def test_an_error_or_an_alarm_stops_the_machine(line, error, position, caplog):
    async with machine() as (board, grbl):
        with pytest.raises(GrblError, match=error):
            await grbl.run([*MOVES[:30], line, *MOVES[30:]])
        assert await has_stopped(board) and board.position == position
        await grbl.unlock()
        await grbl.run(["G0 X7"])
        assert board.position == 7


async def test_a_board_that_resets_gets_no_more_of_the_program(caplog):
    async def reset():
        board.reset()
        board.wire.received.clear()

    async with machine() as (board, grbl), trio.open_nursery() as nursery:
        nursery.start_soon(after, 1.01, reset)
        with pytest.raises((GrblError, ConnectionLost)):
            await grbl.run(MOVES)
        assert await has_stopped(board) and board.wire.received == [gcode.SOFT_RESET]


async def test_a_lost_ok_is_a_timeout(caplog):
    async with machine() as (board, grbl):
        board.loses_an_ok = True
        with pytest.raises(CommandTimeoutError):
            await grbl.run(MOVES)
        await trio.sleep(0.1)
        await grbl.unlock()
        await grbl.run(["G0 X7"])
        assert board.position == 7


async def test_an_unlock_that_fails_leaves_the_halt(caplog):
    async with machine() as (board, grbl):
        await grbl.emergency_stop()
        board.loses_an_ok = True
        await trio.sleep(0.1)
        with pytest.raises(CommandTimeoutError):
            await grbl.unlock()
        with pytest.raises(Halted):
            await grbl.run(MOVES)


async def test_leaving_the_block_resets_the_board():
    async with machine() as (board, grbl):
        await grbl.device.request(b"G0X5")
    assert board.wire.received[-1] == gcode.SOFT_RESET and not board.planner


def test_the_machine_stops_wherever_the_program_is_cancelled(caplog):
    boards = []

    async def scenario():
        async with machine() as (board, grbl):
            boards.append(board)
            await grbl.run(MOVES[:2])

    def check():
        assert not any(board.planner or board.buffer for board in boards)

    cancel_everywhere(scenario, check=check)


async def test_an_unlock_that_is_under_way_does_not_undo_a_later_stop(caplog):
    async with machine() as (board, grbl), trio.open_nursery() as nursery:
        nursery.start_soon(after, 1.01, grbl.emergency_stop)
        with pytest.raises(Halted):
            await grbl.run(MOVES)
        await trio.sleep(0.1)
        nursery.start_soon(after, 0.3, grbl.emergency_stop)
        with pytest.raises(CommandCancelled):
            await grbl.unlock()
        with pytest.raises(Halted):
            await grbl.run(MOVES)
        assert board.position == 20
