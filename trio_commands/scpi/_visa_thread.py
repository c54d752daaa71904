"""The thread of a `Visa`, which makes every call to PyVISA.

On a socket, replies just arrive. Under VISA each must be fetched, and a read that finds no query is
an error to the instrument (-420). So the thread reads only while a reply is owed.

A read cannot be interrupted, and would keep `OUTP OFF` waiting behind a slow query. Nor can it be
made of short reads, since PyVISA drops what it has got when a read times out:

    instrument   -12          3.5
    us           |-- read --| |-- read --|       the answer would be 3.5

So the thread polls the status byte until its MAV bit says that a reply is there, and can write
between two polls. Some backends have no status byte, and some instruments never set that bit. For
those there is one read, which lasts until the query's deadline.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from queue import SimpleQueue
from time import monotonic, sleep
from typing import NamedTuple

from pyvisa import VisaIOError
from pyvisa.constants import StatusCode

from trio_commands.scpi._replies import ReplyDecoder
from trio_commands.scpi._visa import Visa
from trio_commands.scpi._visa_opening import open_resource

Job = Callable[[], None]
MAV = 0x10  # "Message available", in the status byte of IEEE 488.2.
TRIALS, TRIAL_TIME = 2, 0.25  # We look for MAV before this many replies, for this long each.
GRACE = 0.05  # A new message destroys an unread reply, so a query gets this long to be answered.
LONGEST_PAUSE = 0.02  # Between two polls.
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 0.01, 4e6  # VISA counts milliseconds in 32 bits.


class Outgoing(bytes):
    """A message, with what the thread must know of it. The device passes it on as it is."""

    is_query, has_command = False, True  # What plain bytes from `instrument.device` count as.
    watchdog = 0.0  # For its write, and for its reply. With 0, the instrument's.
    deadline: float  # By `time.monotonic`. This and the rest are set when the device sends it.
    may_clear: bool  # Whether device clear may go before it, if a query is unanswered.
    is_closing: bool  # Whether `on_close` has begun.


class Incoming(NamedTuple):
    data: bytes
    last_query: Outgoing | None  # Of those that were written before this was read.


class Worker:
    """Only the thread changes this object, and only `seconds_until_free` is for other threads."""

    def __init__(self, visa: Visa, terminator: bytes, watchdog: float) -> None:
        self._visa, self._terminator, self._watchdog = visa, terminator, watchdog
        self._last_query: Outgoing | None = None
        self._is_owed = False  # This outlasts a connection, as the instrument's own state may.
        self._asked_at = self._read_until = -inf
        self._has_mav = False  # This too, since a new connection may find the instrument busy.
        self._trials_left = TRIALS

    def serve(
        self, jobs: SimpleQueue[Job | None], deliver: Callable[[Incoming | Exception], None]
    ) -> None:
        """One connection, until the job None. A failure is told at once, as closing can be slow."""
        with ExitStack() as closing:
            try:
                self._resource = open_resource(self._visa, closing)
                self._read_until = -inf
                deliver(Incoming(b"", None))
                for job in iter(jobs.get, None):
                    job()
                    if self._is_time_to_read(jobs) and (reply := self._read()) is not None:
                        self._trials_left -= 1
                        deliver(Incoming(reply + self._terminator, self._last_query))
            except Exception as error:
                deliver(error)

    def seconds_until_free(self) -> float:
        return 0 if self._has_mav or not self._is_owed else max(0, self._read_until - monotonic())

    # Jobs

    def write(self, message: Outgoing, done: Job) -> None:
        self._set_timeout(seconds := message.watchdog or self._watchdog)
        if message.may_clear and self._is_owed:
            with suppress(Exception):  # Not all can clear. If the link is dead, the write will say.
                self._resource.clear()
                self._is_owed = False
        # If the write fails, the instrument may hold half a message, and that needs a clear too.
        was_owed, self._is_owed = self._is_owed, True
        self._resource.write_raw(message)
        self._is_owed = was_owed or message.is_query
        if message.is_query:
            self._last_query, self._asked_at = message, monotonic()
            self._read_until = message.deadline
        if message.is_closing and self._has_mav:
            self._poll(seconds)  # On HiSLIP, a write to a dead connection seems to succeed.
        done()

    def expect_another_reply(self) -> None:
        self._is_owed = True

    # Reading

    def _is_time_to_read(self, jobs: SimpleQueue[Job | None]) -> bool:
        if not self._is_owed or monotonic() >= self._read_until:
            return False
        if not self._has_mav:
            self._look_for_mav()
            return True
        while not self._poll(self._watchdog):
            waited = monotonic() - self._asked_at
            if monotonic() >= self._read_until or (waited >= GRACE and not jobs.empty()):
                return False
            sleep(min(waited / 8, LONGEST_PAUSE))
        return True

    def _look_for_mav(self) -> None:
        """The first replies are those to `*IDN?`, and so should come soon."""
        until = monotonic() + min(TRIAL_TIME, (self._read_until - monotonic()) / 2)
        with suppress(Exception):  # Each backend has its own way to say that it cannot poll.
            while self._trials_left > 0 and monotonic() < until and not self._has_mav:
                self._has_mav = self._poll(TRIAL_TIME)
                sleep(0 if self._has_mav else LONGEST_PAUSE / 4)

    def _poll(self, seconds: float) -> bool:
        self._set_timeout(seconds)
        with _timeout_ignored():
            return bool(self._resource.read_stb() & MAV)
        return False

    def _read(self) -> bytes | None:
        """All up to END, or None at the deadline. What came before a timeout is no reply.

        VISA reads a long reply in chunks. pyvisa-py misreports END at the end of a full chunk: on
        USB it always claims one, and on VXI-11 never. So there the bytes must tell.
        """
        resource, chunks = self._resource, list[bytes]()
        decoder, size = ReplyDecoder(self._terminator, True), resource.chunk_size
        with resource.ignore_warning(StatusCode.success_max_count_read), _timeout_ignored():
            while (seconds := self._read_until - monotonic()) > 0:
                self._set_timeout(seconds)
                chunks.append(chunk := resource.visalib.read(resource.session, size)[0])
                if len(chunk) < size or (list(decoder.feed(chunk)) and not decoder.pending):
                    self._is_owed = False
                    return b"".join(chunks)
        self._read_until = -inf
        return None

    def _set_timeout(self, seconds: float) -> None:
        self._resource.timeout = 1000 * min(max(seconds, SHORTEST_TIMEOUT), LONGEST_TIMEOUT)


@contextmanager
def _timeout_ignored() -> Iterator[None]:
    try:
        yield
    except VisaIOError as error:
        if error.error_code != StatusCode.error_timeout:
            raise
