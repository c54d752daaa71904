import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import trio

ROOT = Path(__file__).parent.parent


async def noop():
    pass


async def fail(error, after=0):
    await trio.sleep(after)
    raise error


async def order_of_arrival(tasks):
    """Starts that many tasks at once, and returns their numbers in the order in which they ran."""

    async def arrive(number):
        order.append(number)

    order = []
    async with trio.open_nursery() as nursery:
        for number in range(tasks):
            nursery.start_soon(arrive, number)
    return order


async def stubborn(seconds, result=None):
    """Ignores cancellation for a while, then returns or raises `result`."""
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)
    if isinstance(result, BaseException):
        raise result
    return result


def logged_errors(caplog):
    return [record.exc_info[1] for record in caplog.records if record.exc_info]


def python(*arguments, **options):
    """Run a child Python with warnings as errors, and return it once it has ended."""
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def interrupted(*arguments, after, wait=0.0):
    """Send a child Python a real Ctrl-C once it has printed a line with `after`."""
    if os.name != "posix":
        pytest.skip("sends POSIX signals")
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job inherits "ignore", and then Python installs no handler.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            assert any(after in line for line in child.stdout)
            time.sleep(wait)
            child.send_signal(signal.SIGINT)
            output, errors = child.communicate(timeout=60)
        finally:
            child.kill()
    assert errors.splitlines()[-1] == "KeyboardInterrupt" and "Group" not in errors, errors
    return output
