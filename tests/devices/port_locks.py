"""Prints whether pyserial can open our port. It is a program, since it forks and gives up root."""

import errno
import os
import warnings
from contextlib import contextmanager

import serial
import trio

from trio_commands.devices import Serial

NOBODY = 65534


def report(when):
    try:
        serial.Serial(path, 300).close()
    except serial.SerialException as error:
        print(f"{when}: {errno.errorcode[error.errno]}")
    else:
        print(f"{when}: gets in")


@contextmanager
def child(before_exit=lambda: None):
    """A forked child that lives as long as the block."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(writer)
            os.read(reader, 1)
            before_exit()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.close(writer)
        os.waitpid(pid, 0)


async def main():
    stream = await port()
    report("open")
    with child(stream._port.close):  # As its garbage collector would.
        pass
    report("after a child has closed its copy")
    with child():
        await stream.aclose()
        async with await port():
            report("reconnected while a child has a copy")
        report("closed while a child has a copy")
    async with await Serial(path, baudrate=9600, exclusive=False)():
        report("exclusive=False")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*is multi-threaded")  # Trio's threads are idle by then.
    master, slave = os.openpty()
    path = os.ttyname(slave)
    port = Serial(path, baudrate=9600)
    if os.geteuid() == 0:  # Root may open any port.
        trio.run(trio.to_thread.run_sync, int)  # Import all, while we may still read it.
        os.chown(path, NOBODY, -1)
        os.setuid(NOBODY)
    trio.run(main)
