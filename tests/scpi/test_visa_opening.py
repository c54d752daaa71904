"""`Visa` against pyvisa-sim, and what it refuses."""

import gc
import re
import sys
from contextlib import closing

import pytest
import pyvisa
import trio

from tests.helpers import python
from tests.scpi.vxi11 import CREATE_LINK, Smu
from trio_commands import CommandTimeoutError
from trio_commands.devices import Delimited, FramingError, open_device
from trio_commands.scpi import Visa, open_instrument

pytestmark = pytest.mark.real_time
SUPPLY = "GPIB::9::INSTR"


async def refusal(kind, connect, **options):
    with pytest.raises(kind) as caught:
        async with open_instrument(connect, **options):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    "resource", [SUPPLY, "USB::0x1111::0x2222::0x2468::INSTR", "TCPIP::localhost:2222::INSTR"]
)
async def test_a_simulated_supply_with_no_status_byte_and_no_device_clear(resource):
    async with open_instrument(Visa(resource, "@sim"), watchdog=30, gap=0) as supply:
        assert supply.identity == "SCPI,MOCK,VERSION_1.0"
        await supply.write(":VOLT:IMM:AMPL 2.500;INST P25V")
        with pytest.raises(CommandTimeoutError):
            await supply.query(":VLOT?", watchdog=0.05)
        assert await supply.query_values(":VOLT:IMM:AMPL?") == [2.5]
        with pytest.raises(FramingError, match="one query at a time"):
            await supply.query("OUTP?;:VOLT:IMM:AMPL?")
        assert await supply.query("INST?") == "P25V"
        await supply.write(":VOLT:IMM:AMPL 1.000;INST P6V")  # The simulator outlives the test.


async def test_the_programs_own_resource_manager_and_ours_leave_each_other_alone():
    with closing(pyvisa.ResourceManager("@sim")) as manager:
        theirs = manager.open_resource("GPIB::8::INSTR", write_termination="\n")
        async with open_instrument(Visa(SUPPLY, "@sim"), watchdog=30):
            assert manager.list_opened_resources() == [theirs]
        assert theirs.query("?IDN") == "LSG Serial #1234\n"
        async with open_instrument(Visa(SUPPLY, "@sim"), watchdog=30) as supply:
            manager.close()
            assert await supply.query("INST?") == "P6V"


@pytest.mark.parametrize(
    ("resource", "why"), [("GPIB::30::INSTR", "RSRC_NFOUND"), ("bench", "INV_RSRC_NAME")]
)
async def test_a_resource_that_does_not_exist(resource, why):
    text = await refusal(OSError, Visa(resource, "@sim"))
    assert text.startswith(f"cannot open {resource}: check the name") and why in text


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # pyvisa-py leaves its socket open.
async def test_a_server_that_has_no_such_instrument():
    with Smu() as server:
        resource = server.resource.replace("INSTR", "gpib0,5::INSTR")
        assert f"cannot open {resource}" in await refusal(OSError, Visa(resource, "@py"))
        with trio.fail_after(30):
            while server.links:
                await trio.sleep(0.002)
                gc.collect()


async def test_an_opening_that_is_cancelled_leaves_no_link():
    with Smu(round_trip=0.1) as server:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refusal, OSError, Visa(server.resource, "@py"))
            while not server.links:
                await trio.sleep(0.002)
            nursery.cancel_scope.cancel()
        with trio.fail_after(30):
            while server.links:
                await trio.sleep(0.002)
        assert server.calls[0] == CREATE_LINK and len(server.calls) > 1


@pytest.mark.parametrize("backend", ["@nothing", "/no/such/libvisa.so"])
async def test_a_missing_backend(backend):
    text = await refusal(OSError, Visa(SUPPLY, backend))
    assert f"cannot load its backend {backend!r}: install pyvisa-py" in text


async def test_a_missing_pyvisa(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyvisa", None)
    for module in ("wire", "thread", "opening"):
        monkeypatch.delitem(sys.modules, f"trio_commands.scpi._visa_{module}", raising=False)
    assert "with its `visa` extra" in await refusal(ImportError, Visa(SUPPLY))


def test_pyvisa_is_imported_only_to_open_a_visa():
    program = (
        "import sys, trio_commands.scpi as s; s.Visa('GPIB::9'); print('pyvisa' in sys.modules)"
    )
    assert python("-c", program).stdout == "False\n"


OFF_THE_MAIN_THREAD = f"""
import threading, trio
from trio_commands.scpi import Visa, open_instrument

async def main():
    async with open_instrument(Visa("{SUPPLY}", "@sim"), on_close="OUTP 0"):
        pass

thread = threading.Thread(target=trio.run, args=[main])
thread.start()
thread.join()
"""


def test_on_close_off_the_main_thread_draws_the_warning_that_tcp_does():
    [warning] = python("-c", OFF_THE_MAIN_THREAD).stderr.splitlines()
    assert warning.startswith(SUPPLY) and "main thread" in warning


NATIVE = {
    "TCPIP0::192.0.2.7::5025::SOCKET": "TCP('192.0.2.7', 5025)",
    "tcpip::[2001:db8::7]::5025::socket": "TCP('2001:db8::7', 5025)",
    "ASRL/dev/ttyUSB0::INSTR": "Serial('/dev/ttyUSB0', baudrate=...)",
    "ASRL3::INSTR": "Serial('COM3', baudrate=...)",
    "COM3": "Serial('COM3', baudrate=...)",
}


@pytest.mark.parametrize(("resource", "cure"), NATIVE.items())
def test_a_socket_or_a_serial_port_is_refused_with_what_to_use(resource, cure):
    with pytest.raises(ValueError, match=re.escape(f"use {cure}")):
        Visa(resource)


@pytest.mark.parametrize(
    ("address", "cure"),
    [*NATIVE.items(), (SUPPLY, f"Visa('{SUPPLY}')"), ("meter", "TCP(host, 5025), or Visa(")],
)
def test_a_plain_string_is_refused_with_what_to_use(address, cure):
    with pytest.raises(TypeError, match=re.escape(f"use {cure}")):
        open_instrument(address)


async def test_open_device_cannot_use_a_visa():
    with pytest.raises(TypeError, match=r"Visa\('GPIB::9::INSTR', '@sim'\) needs open_instrument"):
        async with open_device(Visa(SUPPLY, "@sim"), Delimited(b"\n"), watchdog=1):
            pass


async def test_arguments_that_cannot_work():
    with pytest.raises(TypeError, match="takes strings"):
        Visa(9)
    with pytest.raises(TypeError, match="no timeout: see open_instrument's watchdog"):
        Visa(SUPPLY, timeout=2000)
    assert "no attribute 'chunksize'" in await refusal(TypeError, Visa(SUPPLY, "@sim", chunksize=1))
    assert "echo=True is for" in await refusal(ValueError, Visa(SUPPLY, "@sim"), echo=True)
