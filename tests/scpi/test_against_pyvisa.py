"""The devices of pyvisa-sim behind a socket, and PyVISA's parsers on the same bytes."""

from contextlib import asynccontextmanager

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from pyvisa import util
from pyvisa_sim.parser import get_devices

from simulators import HOST
from trio_commands import CommandTimeoutError
from trio_commands.devices import TCP, FramingError
from trio_commands.scpi import open_instrument
from trio_commands.scpi._answers import block_in, values_in
from trio_commands.scpi._messages import with_block
from trio_commands.scpi._replies import Replies

SILENT_ON_ERRORS, ANSWERS_ERRORS = 2222, 3333  # In the names of its resources.


@asynccontextmanager
async def simulated(number):
    async def serve():
        async with await listener.accept() as stream:
            async for data in stream:
                for byte in data:
                    device.write(bytes([byte]))
                await stream.send_all(b"".join(iter(lambda: device.read()[0], b"")))

    device = get_devices("default.yaml", bundled=True)[f"TCPIP0::localhost:{number}::inst0::INSTR"]
    [listener] = await trio.open_tcp_listeners(0, host=HOST)
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        async with open_instrument(TCP(*listener.socket.getsockname()), watchdog=30) as instrument:
            yield instrument


@pytest.mark.real_time
async def test_a_power_supply_that_meets_a_typo_with_silence():
    async with simulated(SILENT_ON_ERRORS) as supply:
        assert supply.identity == await supply.query("*IDN?") == "SCPI,MOCK,VERSION_1.0"
        await supply.write(":VOLT:IMM:AMPL 2.500;INST P25V")
        with pytest.raises(CommandTimeoutError):
            await supply.query(":VLOT?", watchdog=0.1)
        assert await supply.query_values(":VOLT:IMM:AMPL?") == [2.5]
        assert (await supply.query("INST?"), await supply.query("*ESR?")) == ("P25V", "32")


@pytest.mark.real_time
async def test_one_that_answers_each_query_on_a_line_of_its_own(caplog):
    async with simulated(SILENT_ON_ERRORS) as supply:
        with pytest.raises(FramingError, match="one query at a time"):
            await supply.query("OUTP?;:VOLT:IMM:AMPL?")
        assert await supply.query("INST?") == "P6V"


@pytest.mark.real_time
async def test_one_that_answers_a_bad_command_with_an_error():
    async with simulated(ANSWERS_ERRORS) as supply:
        assert await supply.query("BOGUS 1") == "INVALID_COMMAND"
        with pytest.raises(FramingError, match="INVALID_COMMAND"):
            await supply.query_values("BOGUS?")
        assert await supply.query("INST?") == "P6V"


def reply_of(data):
    [reply] = Replies(b"\n", block_terminator=True).decoder().feed(data + b"\n")
    assert reply.problem is None
    return reply


@given(st.binary(max_size=1200), st.sampled_from([b"", b":CURV ", b"1;", b"C1:WF DAT2,"]))
def test_blocks_are_read_and_written_as_pyvisa_does(data, header):
    block = util.to_ieee_block(data, "B")
    assert with_block(b"DATA", data) == b"DATA " + block
    theirs = bytes(util.from_ieee_block(header + block + b"\n", "B"))
    assert block_in(reply_of(header + block)) == theirs == data


@given(
    st.lists(st.floats(-1e37, 1e37), min_size=1),
    st.sampled_from(["f", "e", "+.8E", "g", " .3f"]),
    st.sampled_from(["", ",", "\r"]),
)
def test_values_are_read_as_pyvisa_does(values, form, end):
    text = util.to_ascii_block(values, form) + end
    assert values_in(reply_of(text.encode())) == util.from_ascii_block(text)
