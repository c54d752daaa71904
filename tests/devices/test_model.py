"""A state machine for the device. `--hypothesis-profile long` runs it at length."""

import itertools
import math
from collections import Counter
from contextlib import suppress

import pytest
import trio
from hypothesis import strategies as st

from trio_commands import CommandError
from trio_commands.devices import AwaitReply, Delimited, Marker, Reconnect, Tagged, open_device
from trio_commands.testing import (
    FakeDevice,
    TrioStateMachine,
    faults,
    initialize,
    invariant,
    rule,
)

LINES = Delimited(b"\n")
SLOWEST = 4


class DeviceMachine(TrioStateMachine):
    """The model: a request is written at most once, and gets its own frames or an error."""

    @initialize(
        strategy=st.sampled_from(["await", "lost", "marker", "reconnect", "tagged"]),
        greets=st.booleans(),
    )
    async def connect(self, strategy, greets):
        self.strategy, self.numbers = strategy, itertools.count()
        self.emitted, self.wrong = [], []
        self.wire = FakeDevice(self.respond, LINES)
        resync = {
            "await": AwaitReply(),
            "lost": AwaitReply(lost_after=SLOWEST),
            "marker": Marker(self.probe),
            "reconnect": Reconnect(),
            "tagged": Tagged(),
        }[strategy]
        self.device = await self.enter(
            open_device(
                self.wire.connect,
                LINES,
                watchdog=1,
                resync=resync,
                is_event=lambda frame: frame.startswith(b"+"),
                is_reset=b"boot".__eq__,
                on_connect=self.greet if greets else None,
            )
        )

    def respond(self, request):
        number, frames = request.split()
        return [b"%s part %d" % (number, n) for n in range(int(frames), 0, -1)]

    def probe(self):
        request = b"%d 1" % next(self.numbers)
        return request, self.respond(request)[0].__eq__

    async def greet(self, device):
        for _ in range(2):
            await self.ask(device, "request", 1)

    async def ask(self, device, way, frames, **options):
        number = next(self.numbers)
        request = b"%d %d" % (number, {"request": 1, "send": 0}.get(way, frames))
        expected = self.respond(request)
        accept = (lambda f: f.startswith(b"%d " % number)) if self.strategy == "tagged" else None
        is_last = lambda frame: frame.endswith(b" 1")  # noqa: E731
        with suppress(CommandError, trio.BrokenResourceError):
            if way == "request":
                got = [await device.request(request, accept=accept, **options)]
            elif way == "request_until":
                got = await device.request_until(request, is_last, accept=accept, **options)
            elif way == "send":
                got = await device.send(request, **options) or []
            else:
                async with device.exchange(**options) as x:
                    await x.send(
                        request, accept=accept, is_last=is_last if way == "exchange" else None
                    )
                    got = [await x.receive() for _ in expected]
            if got != expected:
                self.wrong.append((request, got))

    @rule(
        way=st.sampled_from(
            ["request", "request_until", "send", "exchange", "open-ended exchange"]
        ),
        frames=st.integers(1, 3),
        fault=faults(max_seconds=SLOWEST),
        patience=st.sampled_from([math.inf, math.inf, 0.5, 1, 3]),
        cancel_after_ticks=st.none() | st.integers(0, 8),
        waits=st.booleans(),
        options=st.sampled_from([{}, {}, {"urgent": True}, {"urgent": True, "start_within": 1}]),
    )
    async def request(self, way, frames, fault, patience, cancel_after_ticks, waits, options):
        async def caller():
            with scope:
                await self.ask(self.device, way, frames, **options)
            done.set()

        if (way, self.strategy) == ("send", "lost"):
            way = "request"  # A slow `send` would hold back a reply, and so break the promise.
        self.wire.inject(fault)
        scope, done = trio.move_on_after(patience), trio.Event()
        self.nursery.start_soon(caller)
        if cancel_after_ticks is not None:
            for _ in range(cancel_after_ticks):
                await trio.lowlevel.checkpoint()
            scope.cancel()
        if waits:
            await done.wait()

    @rule()
    def emit(self):
        self.emitted.append(b"+%d" % len(self.emitted))
        self.wire.emit(self.emitted[-1])

    @rule(how=st.sampled_from(["power_off", "power_on", "power_on", "reconnect"]))
    def switch(self, how):
        getattr(self.device if how == "reconnect" else self.wire, how)()

    @rule()
    def reboot(self):
        """A device that has just started has no reply left to give, so it takes a power cut."""
        self.wire.power_off()
        self.wire.power_on()
        self.wire.emit_bytes(b"boot\n")

    @rule(seconds=st.sampled_from([0.1, 1, 5]))
    async def wait(self, seconds):
        await trio.sleep(seconds)

    @invariant()
    def no_wrong_answer_and_nothing_sent_twice(self):
        assert self.wrong == []
        assert max(Counter(self.wire.received).values(), default=1) == 1

    async def teardown(self):
        """Once the faults stop, every strategy that can give up on a reply works again."""
        if hasattr(self, "device") and self.strategy != "await":
            self.wire._faults.clear()
            self.wire.power_on()
            await trio.sleep(1000)
            request, is_answer = self.probe()
            assert await self.device.request(request, accept=is_answer)


TestDevice = pytest.mark.usefixtures("caplog")(DeviceMachine.TestCase)
