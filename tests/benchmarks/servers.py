"""The far ends for `wire`. Each is a child process, so its CPU time does not count."""

import os
import random
import select
import socket
import struct
import subprocess
import sys
import time
import tty
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial

from fastcrc import crc16

HOST = "127.0.0.1"
BLOCK_SIZE = 10_000_000
VALUES = 100_000
LIVE_UNITS = (1, 3, 5)


@contextmanager
def serving(server, *numbers):
    """Gives the server's port or path, and the pipe on which it prints."""
    command = [sys.executable, "-u", __file__, server.__name__, *map(str, numbers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().strip(), child.stdout
        finally:
            child.kill()


def listen(serve):
    """One connection at a time, until none has come for a minute."""
    with socket.create_server((HOST, 0)) as listener:
        print(listener.getsockname()[1])
        while select.select([listener], [], [], 60)[0]:
            with listener.accept()[0] as client, suppress(ConnectionError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                serve(client)


def modbus_reply(request):
    """From a unit and a message to the same. Registers hold the address, and all coils are on."""
    function, count = request[1], int.from_bytes(request[4:6])
    if function not in (1, 3):
        return request[:6]
    data = request[2:4] * count if function == 3 else b"\xff" * (count // 8)
    return request[:2] + bytes([len(data)]) + data


def with_crc(body):
    return body + crc16.modbus(body).to_bytes(2, "little")


def modbus_tcp(delay):
    """Answers each request `delay` after it came, however many wait."""

    def serve(client):
        unread, replies = b"", deque()
        while True:
            timeout = max(0, replies[0][0] - time.monotonic()) if replies else None
            if select.select([client], [], [], timeout)[0]:
                if not (data := client.recv(65536)):
                    return
                due, unread = time.monotonic() + delay, unread + data
                answers = b""
                while len(unread) >= (end := 6 + int.from_bytes(unread[4:6])):
                    reply = modbus_reply(unread[6:end])
                    answers += unread[:4] + struct.pack(">H", len(reply)) + reply
                    unread = unread[end:]
                replies.append((due, answers))
            while replies and replies[0][0] <= time.monotonic():
                client.sendall(replies.popleft()[1])

    listen(serve)


def rtu_over_tcp():
    """It takes only reads, which have 8 bytes."""

    def serve(client):
        for request in iter(partial(client.makefile("rb").read, 8), b""):
            client.sendall(with_crc(modbus_reply(request)))

    listen(serve)


def ascii_over_tcp():
    def serve(client):
        for line in client.makefile("rb"):
            reply = modbus_reply(bytes.fromhex(line[1:].decode()))
            client.sendall(f":{reply.hex()}{-sum(reply) % 256:02x}\r\n".upper().encode())

    listen(serve)


def modbus_rtu(delay, seconds_per_byte=0):
    """A bus on a pty. Only `LIVE_UNITS` answer, after `delay` and the time on the wire."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    print(os.ttyname(theirs))
    unread = b""
    while select.select([ours], [], [], 60)[0]:
        unread += os.read(ours, 4096)
        while len(unread) >= 8:
            request, unread = unread[:8], unread[8:]
            if request[0] in LIVE_UNITS:
                if pause := delay + (8 + 7) * seconds_per_byte:
                    time.sleep(pause)
                os.write(ours, with_crc(modbus_reply(request)))


def oscilloscope():
    """Answers a few queries, and no command."""
    chance = random.Random(1)
    replies = {
        b"*IDN?\n": b"ACME,scope,0,1\n",
        b"VOLT?\n": b"+1.000000E+00\n",
        b"DATA?\n": b",".join(b"%+.6E" % chance.gauss() for _ in range(VALUES)) + b"\n",
        b"CURV?\n": b"#8%08d%b\n" % (BLOCK_SIZE, chance.randbytes(BLOCK_SIZE)),
    }

    def serve(client):
        for line in client.makefile("rb"):
            if line in replies:
                client.sendall(replies[line])

    listen(serve)


def timekeeper():
    """Prints the time at which it reads `stop`. It echoes every line but `ignored`."""

    def serve(client):
        for line in client.makefile("rb"):
            if line == b"stop\n":
                print(time.clock_gettime(time.CLOCK_MONOTONIC))
            if line != b"ignored\n":
                client.sendall(line)

    listen(serve)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(float, sys.argv[2:]))
