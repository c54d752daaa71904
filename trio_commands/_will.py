"""`last_will`: a second process that calls a function once this one has died.

    the program                             the will's process
    last_will(fn)   ---- fn, pickled --->   loads fn
    returns         <------ ARMED -------   waits for one of these three:
    revoke()        ------- REVOKE ----->   ends
    an exception    ------- EXECUTE ---->   calls fn, and ends
    death           -- end of the pipe ->   calls fn, and ends

A dying program need do nothing, since the operating system closes its pipes however it died. So
nobody else may hold the program's end of the pipe. It is a bare descriptor, which no garbage
collection closes early.

The first half of this file runs in the program, and the second half in the will's process.
"""

from __future__ import annotations

import atexit
import faulthandler
import inspect
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any, Self, TypeVarTuple

import trio

from trio_commands._common.callables import check_callable
from trio_commands._common.quantities import check_duration

logger = logging.getLogger("trio_commands.will")
Args = TypeVarTuple("Args")
ARMED, REVOKE, EXECUTE = b"<armed>", b"r", b"x"
TRIES = 3
PAUSE = 1.0  # Seconds between tries. A port may stay busy for a moment after its owner's death.
LAST_WORDS = 1.0  # Seconds that the will's process allows for its output to get out.

# Editors and Jupyter kill a program's descendants along with it. So a go-between starts the will's
# process and exits, which leaves that process an orphan.
GO_BETWEEN = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=0, stdout=1)"
# Closing our terminal must not reach it: it gets a session, or on Windows a hidden console.
NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)
APART: dict[str, Any] = {"start_new_session": True, "creationflags": NO_WINDOW}
# The process prints to the program until `fn` is loaded, so an error can say why loading failed.
START = """import pickle, sys
sys.stderr = sys.stdout; sys.stdout.reconfigure(errors="backslashreplace")
sys.path[:], sys.argv[:], *will = pickle.load(sys.stdin.buffer)
from trio_commands._will import attend; attend(*will)"""


def last_will(fn: Callable[[*Args], object], /, *args: *Args, watchdog: float = 60) -> Will:
    """Have another process call `fn(*args)` when this one dies. It needs the `will` extra.

    This covers the endings that `on_close` cannot, such as SIGKILL, a crash and `os._exit`::

        with last_will(make_safe, ADDRESS):
            trio.run(main)

    The will is armed when this call returns. Unless it is revoked, it runs when the program ends,
    even normally. If `fn` raises, it is tried three times in all, a second apart. So `fn` must be
    harmless to repeat. What it prints goes to this program's stderr, as do its errors.

    Args:
        fn: Plain, or async on Trio. A function of the main script or of a notebook is copied now,
            with the globals that it uses. Any other module is imported afresh.
        args: For the function. They are copied now, so pass an address, and not an open device.
        watchdog: Seconds for all the tries. Within a second more, the process says where `fn` is
            stuck, and ends.

    Raises:
        ImportError: The `will` extra is missing.
        RuntimeError: It was called inside Trio or in a frozen program, or the other process could
            not load `fn`.
        TypeError: `fn` has a `yield`, the arguments do not fit it, or either cannot be pickled.
    """
    check_callable("fn", fn)
    check_duration("watchdog", watchdog)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("call last_will outside trio.run, and outside every ProcessorThread")
    if getattr(sys, "frozen", False):
        raise RuntimeError("last_will needs a Python to start, and a frozen program has none")
    if START in sys.orig_argv:  # Each will's process would start another, without end.
        raise RuntimeError("fn's module calls last_will when imported: move that into a function")
    if inspect.isgeneratorfunction(body := inspect.unwrap(fn)) or inspect.isasyncgenfunction(body):
        raise TypeError("fn has a yield, so calling it would do nothing: give a plain or async one")
    with suppress(ValueError):  # Some built-in functions have no signature.
        inspect.signature(fn).bind(*args)
    return Will(pickle.dumps((sys.path, sys.argv, _copy(fn, args), watchdog)))


def _copy(fn: object, args: object) -> bytes:
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("last_will needs cloudpickle: install trio-commands[will]") from error
    # A worker that `multiprocessing` has spawned knows the main script by this name.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    # In older releases, `trio` is an instance of a subclass of module, which cloudpickle refuses.
    reducers = cloudpickle.Pickler.dispatch_table
    reducers[type(trio)] = reducers[type(sys)]
    try:
        return bytes(cloudpickle.dumps((fn, args)))
    except Exception as error:
        cure = "give it plain values, such as an address, and have it open what it needs"
        raise TypeError(f"the will cannot be pickled ({error}): {cure}") from error


class Will:
    """A function that another process will call when this one dies. Get one from `last_will`.

    Leaving its `with` block normally revokes it. If an exception leaves the block, even that of
    `sys.exit(0)`, the function is called at once, and the block waits for it. Dropping the object
    changes nothing, and nor does anything that a forked child does with it.
    """

    def __init__(self, message: bytes) -> None:
        _plug_closed_streams()
        (their_orders, orders), (replies, their_replies) = os.pipe(), os.pipe()
        _pipes[self] = orders, replies
        try:
            _start_process(their_orders, their_replies)
            _send(orders, message)
            _wait_until_armed(replies)
        except BaseException:
            self.revoke()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end(REVOKE if kind is None else EXECUTE)

    def revoke(self) -> None:
        """End the other process without calling the function. It is harmless to repeat."""
        self._end(REVOKE)

    def _end(self, order: bytes) -> None:
        if pipes := _pipes.pop(self, None):
            with open(pipes[1], "rb") as replies:
                if not _send(pipes[0], order, close=True) and order == EXECUTE:
                    logger.warning("the will was not run, because its process had been killed")
                replies.read()  # The pipe ends when the process does.


_pipes: dict[Will, tuple[int, int]] = {}  # Our ends, for each will that is armed.


def _start_process(orders: int, replies: int) -> None:
    command = [sys.executable, "-PSc", GO_BETWEEN, sys.executable, "-Puc", START]
    # An editor's debugger would follow us into that process, and later stop it along with ours.
    undebugged = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", nullcontext)
    with open(orders, "rb") as stdin, open(replies, "wb") as stdout, undebugged():
        subprocess.run(command, stdin=stdin, stdout=stdout, **APART)


def _wait_until_armed(replies: int) -> None:
    said = b""
    while ARMED not in said:
        if not (more := os.read(replies, 4096)):
            raise RuntimeError(f"the will could not be loaded:\n{said.decode(errors='replace')}")
        said += more


def _disinherit() -> None:
    """A forked child that kept the pipes would hide the program's death."""
    while _pipes:
        for descriptor in _pipes.popitem()[1]:
            os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disinherit)


def _send(descriptor: int, data: bytes, *, close: bool = False) -> bool:
    """False if the other end has gone."""
    with suppress(OSError):
        with open(descriptor, "wb", closefd=close) as pipe:
            pipe.write(data)
        return True
    return False


def _plug_closed_streams() -> None:
    """If stderr is closed, the next pipe or port gets its number, and then every error message."""
    while (nowhere := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(nowhere)


# The will's process


def attend(pickled: bytes, watchdog: float) -> None:
    """The main function. Its stdin and stdout are the pipes to the program."""
    _plug_closed_streams()
    orders, replies, stderr = sys.stdin.buffer, os.dup(1), os.dup(2)
    try:
        fn, args = pickle.loads(pickled)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    _relay_output(stderr)
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)  # systemd signals all our processes.
    if not _send(replies, ARMED) or orders.read(1) == REVOKE:
        os._exit(0)  # Without the `atexit` functions of fn's modules, or a wait for their threads.
    # Unlike a timer's thread, this also ends a library that hangs while it holds the GIL.
    limit = min(watchdog + LAST_WORDS, threading.TIMEOUT_MAX / 2)  # It refuses `math.inf`.
    faulthandler.dump_traceback_later(limit, file=stderr, exit=True)
    _execute(fn, args, time.monotonic() + watchdog)


def _relay_output(stderr: int) -> None:
    """The program's terminal or log has often died with it, and a `print` would then raise.

    So all output goes to a pipe of our own, and a thread passes on as much of it as it can.
    """

    def relay() -> None:
        while output := os.read(reader, 4096):
            _send(stderr, output)

    reader, writer = os.pipe()
    _print_to(writer)
    os.close(writer)
    (thread := threading.Thread(target=relay, daemon=True)).start()
    atexit.register(thread.join, LAST_WORDS)
    atexit.register(_print_to, stderr)  # This runs first, and ends the pipe.


def _print_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _execute(fn: Callable[..., object], args: tuple[object, ...], deadline: float) -> None:
    for number in range(1, TRIES + 1):
        try:
            if inspect.isawaitable(result := fn(*args)):
                trio.run(_await, result, deadline)
            return
        except BaseException as error:
            why = traceback.format_exc() if number == TRIES else repr(error)
            print(f"last_will: try {number} of {TRIES} failed: {why}", file=sys.stderr)
        if number < TRIES:
            time.sleep(PAUSE)


async def _await(result: Awaitable[object], deadline: float) -> None:
    """`faulthandler` shows only where threads are, and that would be in Trio's loop."""

    async def report(task: trio.lowlevel.Task) -> None:
        await trio.sleep(max(0, deadline - time.monotonic()))
        stack = traceback.StackSummary.extract(task.iter_await_frames()).format()
        print("last_will: stuck at\n", *stack, sep="", file=sys.stderr)

    trio.lowlevel.spawn_system_task(report, trio.lowlevel.current_task())
    await result
