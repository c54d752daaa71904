"""The Trio side of a `Visa`: what the device connects to, and when device clear is allowed.

Device clear makes an instrument drop a slow query, so that it obeys the next message at once. But
it also empties the input buffer, and so throws away commands that the instrument has not read:

    us           SLOW?    OUTP OFF, urgent    clear
    instrument   busy.........................idle       and the output is still on

So it is allowed only when a reply has shown that every earlier command was read. The exception is
the first message of `on_close`, which matters more than any command before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from queue import SimpleQueue
from time import monotonic

import trio

from trio_commands import CommandOptions, RecoveryError
from trio_commands.devices import Device, DeviceState
from trio_commands.scpi._messages import Message
from trio_commands.scpi._replies import PADDING, Reply, ReplyDecoder
from trio_commands.scpi._visa import Visa
from trio_commands.scpi._visa_thread import Incoming, Job, Outgoing, Worker
from trio_commands.scpi._wire import Hooks, Wire


class VisaWire(Wire, trio.abc.Channel[bytes]):
    """One instrument's `connect`, and also the channel that it gives for each connection.

    A device takes a channel to write each message whole or not at all. So a write that fails
    counts as a lost connection, where on a stream it would count as a cut write.
    """

    is_address = True

    def __init__(self, visa: Visa, terminator: str, watchdog: float, close_within: float) -> None:
        super().__init__(self, terminator, block_terminator=True)
        self.framing = _WholeMessages(terminator.encode())
        self._name, self._watchdog = str(visa), watchdog
        self._longest_stop = close_within / 3  # `on_close` is tried three times.
        self._worker = Worker(visa, terminator.encode(), watchdog)
        self._thread_has_ended = trio.Event()
        self._thread_has_ended.set()
        self._awaited: Outgoing | None = None  # The last query, until it is answered.
        self._is_confirmed = False  # Not at first: an earlier program may have left a command.
        self._is_overtaken = False  # A command followed a query, whose answer cannot confirm it.
        self._is_closing = self._is_first_of_on_close = False

    def __str__(self) -> str:
        return self._name

    # What the instrument tells us

    def prepare(
        self, message: Message, options: CommandOptions, *, is_query: bool
    ) -> tuple[bytes, CommandOptions]:
        """A command of `on_close` gets no watchdog, or it could use up its tries in the queue.

        It may wait there behind a long read. VISA's own timeout still limits the write itself, and
        must leave time for another try: pyvisa-py waits it out if the instrument has hung up.
        """
        payload = Outgoing(self.framing.encode(message.data))
        payload.is_query, payload.has_command = is_query, message.has_command
        payload.watchdog = options.get("watchdog") or self._watchdog
        if self._is_closing and not is_query:
            payload.watchdog = min(payload.watchdog, self._longest_stop)
            return payload, {**options, "watchdog": inf}
        return payload, options

    async def wait_before_query(self, device: Device) -> None:
        """In `on_close`, get back in step first. Its queries are urgent, and so would not wait.

        A new message destroys the reply to an unanswered query. The device would take the next
        reply for that one, and the query of `on_close` would time out.
        """
        if self._is_closing and device.state is DeviceState.OUT_OF_STEP:
            device.require_resync()  # Or it would wait for a probe that was destroyed in that way.
            patience = self._worker.seconds_until_free() + self._watchdog
            with trio.move_on_after(patience), suppress(RecoveryError):
                await device.wait_for(DeviceState.READY)

    def note_reply(self, payload: bytes, *, is_answer: bool) -> None:
        if self._latest.last_query is not self._awaited:
            return  # It was read before the last query was written, whose own read is to come.
        if is_answer and payload is self._awaited:
            self._awaited = None
            self._is_confirmed, self._is_overtaken = not self._is_overtaken, False
        else:
            self._jobs.put(self._worker.expect_another_reply)

    def around_on_close(self, theirs: Hooks) -> Hooks:
        return [self._note_closing, *theirs] if theirs else []

    def _note_closing(self, _instrument: object) -> None:
        self._is_closing = self._is_first_of_on_close = True

    # What the device calls

    async def __call__(self) -> trio.abc.Channel[bytes]:
        """Trio keeps the thread for a while after a connection, and the next one gets it again.

        That matters at the interpreter's exit, when Python starts no new thread for `on_close`.
        """
        await self._thread_has_ended.wait()  # Or the old connection could take the new one's reply.
        self._token, self._jobs = trio.lowlevel.current_trio_token(), SimpleQueue[Job | None]()
        deliver, self._inbox = trio.open_memory_channel[Incoming | Exception](inf)
        serve = partial(self._worker.serve, self._jobs, partial(self._post, deliver.send_nowait))
        has_ended = trio.Event()
        trio.lowlevel.start_thread_soon(serve, lambda _: self._post(has_ended.set), self._name)
        self._thread_has_ended = has_ended
        try:
            await self.receive()  # An empty message says that the resource is open.
        except BaseException:
            self._jobs.put(None)
            raise
        return self

    async def send(self, value: bytes) -> None:
        """If the write fails, `receive` raises, and the device then cancels this call.

        A message whose sender gives up is still written, as on a socket, since it may be a stop.
        """
        message = value if isinstance(value, Outgoing) else Outgoing(value)
        message.deadline = monotonic() + message.watchdog
        message.may_clear = self._is_confirmed or self._is_first_of_on_close
        message.is_closing = self._is_closing
        if message.has_command:
            self._is_confirmed = False
            self._is_overtaken |= self._awaited is not None
        if message.is_query:
            self._awaited = message
        if message.is_query and not message.is_closing:  # Its reply will show that it was written.
            return self._jobs.put(partial(self._worker.write, message, lambda: None))
        is_written = trio.Event()
        self._jobs.put(partial(self._worker.write, message, partial(self._post, is_written.set)))
        await is_written.wait()
        self._is_first_of_on_close &= not message.is_closing

    async def receive(self) -> bytes:
        if isinstance(news := await self._inbox.receive(), Exception):
            raise news
        self._latest = news
        return news.data

    async def aclose(self) -> None:
        self._jobs.put(None)
        await self._thread_has_ended.wait()

    def _post(self, fn: Callable[..., object], *args: object) -> None:
        """For the thread, which may outlast Trio if it is in a long read."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(fn, *args)


class _WholeMessages:
    """The framing of a `Visa`, and its decoder. It is fed all that came up to one END signal.

    That is one reply, whatever its bytes say. So the rest of a block, after a read that timed out,
    can neither pass for many replies nor swallow the next.
    """

    pending = b""

    def __init__(self, terminator: bytes) -> None:
        self._terminator = terminator

    def encode(self, payload: bytes) -> bytes:
        return payload if isinstance(payload, Outgoing) else payload + self._terminator

    def decoder(self) -> _WholeMessages:
        return self

    def feed(self, data: bytes) -> Iterator[bytes]:
        decoder = ReplyDecoder(self._terminator, block_terminator=True)
        if len(replies := list(decoder.feed(data))) > 1 or decoder.pending:
            replies = [reply := Reply(data.strip(PADDING))]
            reply.problem = "it has several lines, or a block that is shorter than it says"
        return iter(replies)
