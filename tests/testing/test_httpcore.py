"""`explore` finds a real deadlock in somebody else's package, given no hint.

In httpcore 1.0.9, a request that leaves a full pool has a new connection made for the next request
in line. If that one is cancelled too, nobody ever opens the connection, and it keeps its place in
the pool for good.
"""

import pytest
import trio

from trio_commands.testing import explore

httpcore = pytest.importorskip("httpcore")
pytestmark = pytest.mark.skipif(httpcore.__version__ != "1.0.9", reason="the deadlock is 1.0.9's")

URL = "http://server.invalid/"


class SlowStream(httpcore.AsyncMockStream):
    async def read(self, max_bytes, timeout=None):
        await trio.sleep(0.01)
        return b"HTTP/1.1 204 No Content\r\n\r\n"


class InMemory(httpcore.AsyncNetworkBackend):
    async def connect_tcp(self, *address, **options):
        await trio.sleep(0.01)
        return SlowStream([])


def open_pool():
    return httpcore.AsyncConnectionPool(max_connections=1, network_backend=InMemory())


def test_explore_finds_that_cancelled_requests_can_block_the_pool():
    async def scenario(trial):
        async def get():
            with trial.cancellable():
                await pool.request("GET", URL)

        async with open_pool() as pool:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(get)
                nursery.start_soon(get)
            await pool.request("GET", URL)

    waiting = r"waiting at wait \(httpcore/_synchronization.py:\d+\), called from scenario \(test_"
    with pytest.raises(AssertionError, match=rf"deadlock in scenario.*\n.*{waiting}") as caught:
        explore(scenario, runs=3_000, max_stall=0, seed=0)
    assert "was cancelled in task 'get' #2" in caught.value.__notes__[0]
