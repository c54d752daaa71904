"""The shape that keeps devices easy to follow."""

import ast
import sys
from pathlib import Path

import pytest
import trio

from tests.helpers import ROOT
from trio_commands.devices import Delimited, open_device


def reached_from(module, seen):
    """Every module that this one imports, directly or not."""
    path = ROOT / f"{module.replace('.', '/')}.py"
    if module not in seen:
        seen.add(module)
        for node in ast.walk(ast.parse(path.read_text())) if path.exists() else ():
            if isinstance(node, ast.ImportFrom):
                reached_from(node.module, seen)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    reached_from(alias.name, seen)
    return seen


def test_the_core_imports_no_trio_and_no_clock():
    reached = reached_from("trio_commands.devices._protocol.core", set())
    assert "trio_commands.devices._protocol.ledger" in reached and "trio_commands" not in reached
    assert not {name.partition(".")[0] for name in reached} & {"trio", "time", "socket", "os"}


@pytest.mark.real_time
async def test_a_request_crosses_five_files(nursery):
    async def connect():
        return ours

    async def answer():
        async for request in theirs:
            await theirs.send_all(request)

    def note(frame, event, _):
        if (path := Path(frame.f_code.co_filename)).parent == ROOT / "trio_commands/devices":
            crossed.add(path.stem)

    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    nursery.start_soon(answer)
    crossed = set()
    async with theirs, open_device(connect, Delimited(b"\n"), watchdog=60) as device:
        await device.request(b"a")
        sys.setprofile(note)
        try:
            await device.request(b"b")
        finally:
            sys.setprofile(None)
        nursery.cancel_scope.cancel()
    assert crossed == {"_device", "_framing", "_driver", "_core", "_ledger"}
