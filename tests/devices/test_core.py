"""Rules of the core at exact times. In a `Rig`, `gap` is 1 and the watchdog is 8."""

from math import inf

import pytest
import trio

from tests.devices.harness import Harness
from tests.devices.wires import attempt, only_on
from trio_commands.devices import (
    AwaitReply,
    Datagrams,
    Delimited,
    DeviceState,
    FramingError,
    Marker,
    Reconnect,
    Silence,
    Sized,
    Tagged,
)

LINES = Delimited(b"\n")
COUNTED = Sized(lambda buffer: buffer[0])
CHECKED = Sized(lambda buffer: buffer[0], check=lambda frame: frame.endswith(b"."))
LOSES = AwaitReply(lost_after=10)
MARKER = Marker(lambda: (b"mark", b"marked".__eq__))
TICK = 1 / 64
EVENTS = {"is_event": lambda frame: frame.startswith(b"EVT")}
RESETS = {"is_reset": b"BOOT".__eq__}
TAGS = {"tag_of": lambda frame: frame[:1]}
UNTIL_END = {"is_last": lambda frame: frame.endswith(b"END")}


class Rig(Harness):
    """A core that has just finished listening, at time 0, on a wire that takes writes at once."""

    def __init__(self, framing=LINES, **settings):
        super().__init__(framing, now=-1, watchdog=8, gap=1, **settings)
        self.writes, self.is_blocked = [], False
        self.connect()

    def connect(self):
        super().connect()
        self.wait(1)

    def ask(self, payload=b"q", **options):
        request = self.submit(payload, **options)
        self.write()
        return request

    def cancel(self, request, watchdog=8):
        request.abandon(request.made_at + watchdog)
        return request

    def owe(self, payload=b"q", watchdog=8, **options):
        return self.cancel(self.ask(payload, **options), watchdog)

    def time_out(self, request):
        self.wait(request.made_at + 8 - self.now)
        self.cancel(request)

    def write(self):
        while (data := self.start_write()) is not None:
            self.writes.append((self.now, data))
            if not self.is_blocked:
                self.end_write()

    def hear(self, data, then_wait=0):
        self.receive(data)
        self.wait(then_wait)

    def wait(self, seconds):
        end = self.now + seconds
        self.write()
        while self.deadline <= end:
            self.now = max(self.now, self.deadline)
            self.ring()
            self.write()
        self.now = end

    def is_freed_at(self, time):
        self.wait(time - TICK - self.now)
        was_owed = self.debts > 0
        self.wait(TICK)
        return was_owed and not self.debts


# Heads and noise


@pytest.mark.parametrize("settings", [{}, EVENTS])
def test_a_write_waits_for_gap_after_noise_which_is_then_no_part_of_the_reply(settings):
    rig = Rig(**settings)
    rig.hear(b"\0", 0.25)
    request = rig.ask()
    rig.wait(2)
    rig.hear(b"re\n")
    assert (rig.writes, request.frames) == ([(1, b"q\n")], [b"re"])


@pytest.mark.parametrize("noise", [b"", b"\0"])
@pytest.mark.parametrize("stalls", [1, 20])
def test_the_tail_of_a_stalled_event_is_no_reply(noise, stalls):
    rig = Rig(**EVENTS)
    rig.hear(noise, 1)
    rig.hear(b"EVT", 1)
    for _ in range(stalls):
        rig.hear(b" ", 1)
    request = rig.ask()
    rig.hear(b"21\nre\n")
    assert (rig.events, request.frames) == ([b"EVT" + b" " * stalls + b"21"], [b"re"])


@pytest.mark.parametrize("rest", [b"\nre\r\n", b"re\r\n"])
def test_a_stray_that_stalls_inside_its_delimiter_does_not_spoil_the_reply(rest):
    rig = Rig(Delimited(b"\r\n"))
    rig.hear(b"stray\r", 1)
    request = rig.ask()
    rig.hear(rest)
    assert request.frames == [b"re"]


@pytest.mark.parametrize("is_urgent", [False, True])
def test_endless_chatter_holds_an_urgent_write_and_endless_events_any_for_gap(is_urgent):
    rig = Rig(**({} if is_urgent else EVENTS))
    rig.hear(b"EVT")
    rig.ask(urgent=is_urgent)
    for _ in range(8):
        rig.hear(b"\nEVT", 0.25)
    assert rig.writes == [(1, b"q\n")]


def test_a_write_that_was_withdrawn_does_not_shorten_the_hold_of_the_next():
    rig = Rig(**EVENTS)
    rig.hear(b"EVT")
    rig.owe()
    rig.hear(b"\n", 5)
    rig.hear(b"\0")
    rig.ask()
    rig.wait(2)
    assert rig.writes == [(6, b"q\n")]


def test_a_reply_whose_first_frame_was_glued_to_noise_is_not_returned_without_it():
    rig = Rig()
    request = rig.submit(b"q", urgent=True, **UNTIL_END)
    rig.hear(b"\0", 0.5)
    rig.hear(b"\0", 0.5)
    rig.hear(b"first\nEND\n")
    assert isinstance(request.error, FramingError)


def test_a_skipped_byte_fails_a_reply_of_many_frames_which_stays_owed():
    rig = Rig(CHECKED)
    request = rig.ask(**UNTIL_END)
    rig.hear(b"\0\2.")
    assert isinstance(request.error, FramingError)
    assert rig.cancel(request).stage == "owed"


def test_garbage_settles_no_debt():
    rig = Rig(CHECKED)
    debt = rig.owe()
    rig.hear(b"\3\0?", 100)
    assert debt.stage == "owed"


def test_a_reply_behind_a_false_start_is_found_after_gap_or_when_the_connection_ends():
    for ends in (False, True):
        rig = Rig(CHECKED)
        request = rig.ask()
        rig.hear(b"\x50\2.", 1 - TICK)
        assert not request.frames
        rig.hang_up() if ends else rig.wait(TICK)
        assert (request.frames, request.error) == ([b"\2."], None)


def test_a_wrong_length_is_mended_by_a_timeout_with_bytes_that_answered_nothing():
    rig = Rig(COUNTED, resync=Tagged())
    rig.hear(b"\x50")
    first = rig.ask(accept=b"\2a".__eq__)
    rig.wait(1)
    rig.hear(b"\2a")
    rig.time_out(first)
    second = rig.ask(accept=b"\2b".__eq__)
    rig.hear(b"\2b")
    assert second.is_done


def test_silence_alone_does_not_drop_the_head_of_a_reply_that_a_tag_owes():
    rig = Rig(COUNTED, **TAGS)
    debt = rig.owe(b"\3")
    rig.hear(b"\3a")
    rig.time_out(rig.ask(b"\2"))
    rig.hear(b"b")
    assert debt.stage == "over"


# Giving up


@pytest.mark.parametrize(("watchdog", "lost_at"), [(1, 10), (8, 10), (20, 22)])
def test_a_longer_watchdog_extends_lost_after(watchdog, lost_at):
    rig = Rig(resync=LOSES)
    rig.owe(watchdog=watchdog)
    assert rig.is_freed_at(lost_at)


def test_lost_after_counts_from_when_the_last_byte_has_left():
    rig = Rig(resync=LOSES)
    rig.is_blocked = True
    rig.owe()
    rig.end_write(drains_in=3)
    assert rig.is_freed_at(13)


@pytest.mark.parametrize("noise", [b"", b"\0"])
def test_lost_after_waits_for_a_reply_that_began_in_time(noise):
    rig = Rig(resync=LOSES, **EVENTS)
    rig.hear(noise, 1)
    rig.owe()
    rig.wait(9)
    rig.hear(b"half")
    assert rig.is_freed_at(20)


def test_lost_after_starts_again_with_each_frame_of_a_long_reply():
    rig = Rig(resync=LOSES)
    rig.owe(**UNTIL_END)
    rig.wait(9)
    rig.hear(b"first\n")
    assert rig.is_freed_at(19)


@only_on("memory")
@pytest.mark.parametrize("hops", range(9))
async def test_a_reply_at_the_last_instant_may_still_pass_from_task_to_task(peer, nursery, hops):
    async with peer.open(resync=LOSES, recover_timeout=20) as device:
        await device.wait_for(DeviceState.READY)
        lost_at = trio.current_time() + 10
        await peer.abandon(device.request, b"!a")
        following = attempt(nursery, device.request, b"b")
        arrive = await peer.prepare(b"re:a\n")
        await trio.sleep_until(lost_at)
        for _ in range(hops):
            await trio.lowlevel.checkpoint()
        assert device.state is DeviceState.OUT_OF_STEP
        arrive()
        await trio.sleep(1)
        assert (following.value, following.after) == (b"re:b", 10)


def test_timers_of_settled_debts_do_not_pile_up():
    rig = Rig(resync=AwaitReply(lost_after=1e9))
    for _ in range(500):
        rig.owe()
        rig.hear(b"late\n")
    assert rig.kept.timers < 20


def test_urgent_requests_to_a_mute_device_owe_a_bounded_amount():
    rig = Rig()
    for _ in range(1100):
        rig.owe(urgent=True)
    assert rig.debts == 1024


def test_three_silent_timeouts_in_a_row_drop_the_connection():
    rig = Rig(resync=Tagged())
    for is_heard in (False, False, True, False, False, False):
        assert rig.link == "open"
        together = [rig.ask(accept=b"re".__eq__) for _ in range(3)]
        if is_heard:
            rig.hear(b"stray\n")
        for request in together:
            rig.time_out(request)
    assert rig.link == "down"


# Urgent requests


def test_an_urgent_request_cancels_its_rival_and_is_confirmed_after_that_reply():
    rig = Rig()
    rival, urgent = rig.ask(), rig.ask(b"off", urgent=True)
    rig.hear(b"re:q\nre:off\n")
    assert rival.is_cancelled
    assert (rival.frames, urgent.frames) == ([], [b"re:off"])
    assert rig.discards == [(b"re:q", "late")]


def test_behind_a_debt_it_takes_no_frame_that_the_debt_rejects():
    rig = Rig()
    rig.owe(accept=b"re:q".__eq__)
    urgent = rig.ask(b"off", urgent=True)
    rig.hear(b"re:off\n")
    assert (urgent.frames, rig.discards) == ([], [(b"re:off", "rejected")])


def test_behind_a_lost_reply_it_is_not_confirmed():
    rig = Rig(resync=LOSES)
    rig.owe()
    rig.wait(9)
    urgent = rig.ask(b"off", urgent=True)
    rig.wait(2)
    rig.hear(b"whose?\n")
    assert (urgent.is_done, rig.state) == (False, DeviceState.READY)


@pytest.mark.parametrize("has_read_all", [True, False])
def test_it_is_not_confirmed_if_a_flood_left_older_bytes_unread_at_its_write(has_read_all):
    rig = Rig()
    urgent = rig.submit(b"off", urgent=True)
    rig.start_write(has_read_all=has_read_all)
    rig.end_write()
    rig.hear(b"whose?\n")
    assert urgent.is_done == has_read_all
    assert rig.discards == ([] if has_read_all else [(b"whose?", "unconfirmed")])


def test_a_frame_that_may_be_a_lost_reply_does_not_show_that_the_urgent_write_arrived():
    rig = Rig(resync=LOSES)
    rig.owe()
    rig.wait(9)
    rig.ask(b"off", urgent=True)
    rig.wait(2)
    rig.hear(b"whose?\n")
    assert not rig.is_last_write_confirmed
    rig.ask()
    rig.hear(b"re:q\n")
    assert rig.is_last_write_confirmed


def test_its_lost_after_starts_when_the_debt_before_it_ends():
    rig = Rig(resync=LOSES)
    rig.owe()
    rig.owe(b"off", urgent=True)
    assert rig.is_freed_at(20)


def test_under_reconnect_it_waits_for_a_new_connection():
    rig = Rig(resync=Reconnect())
    rival = rig.ask()
    assert rig.submit(b"off", urgent=True) is None
    assert (rival.stage, rig.link) == ("over", "down")


# Resets


@pytest.mark.parametrize(("lost_after", "forgotten_at"), [(inf, 9), (2, 9), (10, 11)])
def test_after_a_banner_a_reply_is_awaited_for_a_watchdog_or_lost_after(lost_after, forgotten_at):
    rig = Rig(resync=AwaitReply(lost_after=lost_after), **RESETS)
    request = rig.ask()
    rig.wait(1)
    rig.hear(b"BOOT\n")
    assert (type(request.error), rig.events) == (trio.BrokenResourceError, [b"BOOT"])
    assert rig.is_freed_at(forgotten_at)


def test_an_urgent_request_behind_it_is_forgotten_one_watchdog_later():
    rig = Rig(**RESETS)
    rig.owe()
    rig.hear(b"BOOT\n", 1)
    rig.owe(b"off", urgent=True)
    assert rig.is_freed_at(16)


def test_a_banner_on_a_new_connection_frees_a_device_that_has_on_connect():
    rig = Rig(has_on_connect=True, **RESETS)
    rig.ask()
    rig.hang_up()
    rig.connect()
    rig.hear(b"BOOT\n")
    assert rig.is_freed_at(9)


def test_a_banner_is_seen_behind_the_event_that_the_reboot_cut():
    rig = Rig(**EVENTS, **RESETS)
    request = rig.ask()
    rig.hear(b"EVT t=2", 1)
    rig.hear(b"BOOT\n")
    assert (type(request.error), rig.events) == (trio.BrokenResourceError, [b"BOOT"])


def test_a_write_that_ends_after_the_banner_gets_a_whole_watchdog():
    rig = Rig(**RESETS)
    rig.is_blocked = True
    rig.ask()
    rig.hear(b"BOOT\n", 7)
    rig.end_write()
    assert rig.is_freed_at(15)


# Lost connections and failed writes


def test_a_torn_event_costs_one_watchdog_on_the_next_connection():
    rig = Rig(**EVENTS)
    rig.hear(b"EVT t=")
    rig.hang_up()
    rig.wait(100)
    rig.connect()
    assert rig.is_freed_at(108)


def test_an_urgent_reply_behind_a_torn_event_is_not_forgotten_with_it():
    rig = Rig(**EVENTS)
    rig.hear(b"EVT t=")
    rig.hang_up()
    rig.connect()
    urgent = rig.owe(b"off", urgent=True)
    rig.wait(100)
    assert urgent.stage == "owed"


@pytest.mark.parametrize(("watchdog", "outage", "freed_at"), [(8, 100, 111), (50, 0, 52)])
def test_a_tail_outlasts_the_outage_and_the_debt_that_it_may_settle(watchdog, outage, freed_at):
    rig = Rig(resync=LOSES, **EVENTS)
    request = rig.ask()
    rig.hear(b"EVT t=")
    rig.hang_up()
    rig.cancel(request, watchdog)
    rig.wait(outage)
    rig.connect()
    rig.hear(b"21\n")
    assert rig.is_freed_at(freed_at)


def test_with_tags_a_torn_frame_owes_nothing():
    rig = Rig(**TAGS)
    rig.hear(b"half")
    rig.hang_up()
    assert rig.debts == 0


def test_half_a_delimiter_on_the_next_connection_spoils_no_reply():
    rig = Rig(Delimited(b"\r\n"), **TAGS)
    rig.hear(b"torn\r")
    rig.hang_up()
    rig.connect()
    request = rig.ask(b"a?")
    rig.hear(b"\na!\r\n")
    assert request.frames == [b"a!"]


def test_a_reply_that_began_in_time_is_still_awaited_after_it_is_torn():
    rig = Rig(resync=LOSES, **TAGS)
    rig.owe(b"a?", **UNTIL_END)
    rig.wait(9)
    rig.hear(b"a1")
    rig.hang_up()
    assert rig.is_freed_at(19)


def test_a_framing_error_during_a_write_cuts_it():
    rig = Rig(Delimited(b"\n", max_frame=3))
    rig.is_blocked = True
    rig.ask()
    rig.hear(b"too long")
    assert rig.link == "cut"


def test_a_probe_that_could_not_be_written_forgives_nothing():
    rig = Rig(resync=MARKER)
    rig.assume_in_sync()
    rig.owe()
    rig.is_blocked = True
    rig.probe()
    rig.write()
    rig.fail_write("nothing")
    assert rig.state is DeviceState.OUT_OF_STEP


def test_the_probe_that_finds_the_peer_dead_is_not_left_for_the_next_connection():
    rig = Rig(resync=MARKER)
    for _ in range(4):
        rig.probe()
        rig.wait(5)
    assert (rig.link, len(rig.writes), rig.queued) == ("down", 3, [])


# Echo


def test_nothing_before_the_echo_is_the_reply():
    rig = Rig(echo=True)
    request = rig.ask(b"query")
    for piece in (b"old\n\0qu", b"ery\nre\n"):
        rig.hear(piece)
    assert request.frames == [b"re"]


def test_a_send_is_done_only_with_its_echo():
    rig = Rig(echo=True)
    send = rig.ask(has_reply=False)
    assert not send.is_done
    rig.hear(b"q\n")
    assert send.is_done


def test_an_event_behind_noise_and_an_echo_is_no_reply():
    rig = Rig(echo=True, **EVENTS)
    request = rig.ask()
    rig.hear(b"\0q\nEVT\nre\n")
    assert (rig.events, request.frames) == ([b"EVT"], [b"re"])


def test_noise_does_not_spoil_the_late_reply_to_a_request_that_left_before_its_echo():
    rig = Rig(echo=True)
    debt = rig.owe()
    rig.hear(b"\0q\nre\n")
    assert debt.stage == "over"


def test_noise_does_not_spoil_the_first_reply_to_requests_that_went_out_together():
    rig = Rig(echo=True, **TAGS)
    first, _ = rig.submit(b"a?", **UNTIL_END), rig.ask(b"b?")
    rig.hear(b"\0a?\nb?\na1\naEND\n")
    assert first.frames == [b"a1", b"aEND"]


def test_bytes_that_looked_like_an_echo_are_not_lost_with_its_request():
    rig = Rig(echo=True, resync=Tagged())
    first = rig.ask(b"a?")
    rig.hear(b"a?\n")
    second = rig.ask(b"b?")
    rig.hear(b"b")
    rig.cancel(second)
    rig.hear(b"ig\n")
    assert first.frames == [b"big"]


def test_many_requests_that_left_before_their_echoes_are_all_settled():
    rig, tags = Rig(echo=True, **TAGS), [bytes([tag]) for tag in range(65, 95)]
    for tag in tags:
        rig.owe(tag + b"?")
    rig.hear(b"".join(tag + end for end in (b"?\n", b"!\n") for tag in tags))
    assert rig.debts == 0


def test_echoes_that_a_mute_device_never_gives_do_not_pile_up():
    rig = Rig(echo=True, resync=MARKER)
    rig.hear(b"\n")
    for _ in range(100):
        rig.probe()
        rig.write()
    assert rig.kept.echoes <= 10


def test_half_an_echo_is_a_torn_frame():
    rig = Rig(echo=True)
    rig.ask(b"query")
    rig.hear(b"que")
    rig.hang_up()
    assert rig.debts == 2


# Tags


def test_a_tag_rests_from_its_third_loss_ever_longer_until_it_answers():
    rig, rests = Rig(resync=LOSES, **TAGS), []
    for _ in range(8):
        rig.owe(b"a?")
        rig.wait(10)
        lost_at = rig.now
        while rig.tag_state(b"a") == "resting":
            rig.wait(0.5)
        rests.append(rig.now - lost_at)
    assert rests == [0, 0, 1, 2, 4, 8, 10, 10]
    rig.ask(b"a?")
    rig.hear(b"a!\n")
    assert rig.kept.tags == 0


def test_a_debt_blocks_only_its_tag_which_is_stuck_after_recover_timeout():
    rig = Rig(**TAGS)
    rig.owe(b"a?")
    rig.wait(5 - TICK)
    assert rig.tag_state(b"a") == "busy"
    rig.wait(TICK)
    assert (rig.tag_state(b"a"), rig.tag_state(b"b")) == ("stuck", "free")
    assert rig.state is DeviceState.READY


def test_what_is_kept_about_tags_that_never_come_back_is_bounded():
    rig = Rig(resync=LOSES, tag_of=bytes)
    for number in range(1000):
        rig.owe(b"%d" % number)
        rig.wait(1)
    assert rig.kept.tags < 80


# Framings with no ends of their own


@pytest.mark.parametrize(
    ("framing", "writes"),
    [
        (COUNTED, [(0, b"a"), (0, b"b")]),
        (Datagrams(), [(0, b"a"), (0, b"b")]),
        (Silence(2), [(0, b"a"), (2, b"b")]),
    ],
)
def test_each_request_has_a_write_of_its_own_and_the_silence_that_its_framing_needs(
    framing, writes
):
    rig = Rig(framing, **TAGS)
    rig.submit(b"a")
    rig.submit(b"b")
    rig.wait(5)
    assert rig.writes == writes


def test_a_reply_ends_with_its_silence_and_a_write_waits_for_that_of_a_stray():
    rig = Rig(Silence(2))
    rig.hear(b"stray")
    request = rig.ask()
    rig.wait(2 - TICK)
    assert request.stage == "queued"
    rig.wait(TICK)
    rig.hear(b"r", 1.5)
    rig.hear(b"e", 2 - TICK)
    assert not request.frames
    rig.wait(TICK)
    assert request.frames == [b"re"]


def test_an_empty_datagram_answers_only_a_request_from_before_it():
    rig = Rig(Datagrams())
    rig.hear(b"")
    request = rig.ask()
    assert not request.frames
    rig.hear(b"")
    assert request.frames == [b""]
