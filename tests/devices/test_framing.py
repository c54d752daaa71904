from itertools import pairwise
from math import inf
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_commands.devices import Datagrams, Delimited, FramingError, Silence, Sized
from trio_commands.devices._protocol.framing import cutter_for

SILENCE = object()

framings = st.sampled_from(
    [
        Delimited(b"\1", max_frame=5),
        Delimited(b"\1\2", max_frame=5),
        Delimited(b"\1\1", max_frame=5),
        Sized(lambda buffer: buffer[1] + 1 if len(buffer) > 1 else None, max_frame=5),
        Sized(lambda buffer: buffer.find(2) + 1 or None, max_frame=5),
    ]
)


def decode(framing, pieces):
    decoder, frames = framing.decoder(), []
    try:
        for piece in pieces:
            for frame in decoder.feed(piece):
                frames.append(frame)
    except FramingError:
        return frames, FramingError
    return frames, decoder.pending


@given(framings, st.lists(st.integers(0, 6)).map(bytes), st.sets(st.integers(0, 30)))
def test_any_bytes_cut_any_way_give_the_same_frames_or_a_framing_error(framing, data, cuts):
    pieces = [data[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    frames, rest = decode(framing, pieces)
    assert (frames, rest) == decode(framing, [data])
    assert all(type(frame) is bytes and len(frame) <= 5 for frame in frames)
    if rest is not FramingError:
        assert b"".join(map(framing.encode, frames)) + rest == data


def test_delimited_refuses_what_would_become_two_requests():
    assert Delimited(b"\r\n", send=b"\r").encode(b"a\n") == b"a\n\r"
    assert Delimited(b"\n", send=b"").encode(b"a\n") == b"a\n"
    for framing, payload in ((Delimited(b"\n"), b"a\nb"), (Delimited(b";;"), b"a;")):
        with pytest.raises(ValueError, match="two requests"):
            framing.encode(payload)
    with pytest.raises(TypeError, match="encode"):
        Delimited("\n")
    with pytest.raises(ValueError, match="Sized"):
        Delimited(b"")


def test_a_size_of_that_raises_is_a_framing_error():
    with pytest.raises(FramingError, match="IndexError"):
        list(Sized(lambda buffer: buffer[9]).decoder().feed(b"a"))


def cut(framing, pieces):
    """Each frame with its position, the bytes that were skipped, and what is left."""
    cutter, frames, skipped = cutter_for(framing), [], b""
    try:
        for piece in pieces:
            found = cutter.after_silence() if piece is SILENCE else cutter.cut(piece)
            for start, data, is_frame in filter(None, found):
                if is_frame:
                    frames.append((start, data))
                else:
                    skipped += data
    except FramingError:
        return frames, skipped, FramingError
    return frames, skipped, cutter.peek(cutter.start, cutter.end - cutter.start)


def frames_of(framing, *pieces):
    return [frame for _, frame in cut(framing, pieces)[0]]


def length_second(buffer):
    return 0 if buffer[0] != 2 else buffer[1] if len(buffer) > 1 else None


def has_sum(frame):
    return len(frame) > 2 and sum(frame[:-1]) % 256 == frame[-1]


def summed(body):
    start = bytes([2, len(body) + 3]) + body
    return start + bytes([sum(start) % 256])


CHECKED = Sized(length_second, check=has_sum, max_frame=100)
GOOD = summed(b"ok")
few_bytes = st.lists(st.integers(0, 2), min_size=1, max_size=3).map(bytes)
any_framing = st.builds(
    Delimited,
    st.lists(few_bytes, min_size=1, max_size=4).map(tuple),
    send=st.just(b""),
    skip_empty=st.booleans(),
    max_frame=st.integers(1, 12),
) | st.builds(
    Sized,
    st.sampled_from([length_second, lambda b: b[0] - 1, lambda b: b.find(2) + 1 or None]),
    check=st.sampled_from([None, lambda frame: sum(frame) % 2]),
    max_frame=st.integers(1, 12),
)


@settings(max_examples=5 * settings().max_examples)
@given(any_framing, st.lists(st.integers(0, 4)).map(bytes), st.sets(st.integers(0, 30)))
def test_positions_and_skipped_bytes_do_not_depend_on_the_cuts_either(framing, data, cuts):
    whole = cut(framing, [data])
    for pieces in (split(data, 1), [data[a:b] for a, b in pairwise([0, *sorted(cuts), None])]):
        frames, skipped, rest = cut(framing, pieces)
        assert (frames, rest) == (whole[0], whole[2])
        assert skipped == whole[1] or rest is FramingError
    assert all(data[start:].startswith(frame) for start, frame in whole[0])


def split(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    ("delimiters", "data", "frames"),
    [
        ((b"\r", b"\n"), b"a\rb\nc", [b"a", b"b"]),
        ((b"\n", b"\r\n"), b"a\r\nb\n", [b"a", b"b"]),
        ((b"\r\n", b"\r"), b"a\r\nb\rc\r\n\r", [b"a", b"b", b"c", b""]),
        ((b"\r\n", b"> "), b"a> b\r\n", [b"a", b"b"]),
    ],
)
def test_the_earliest_of_several_delimiters_ends_a_frame(delimiters, data, frames, size):
    assert frames_of(Delimited(delimiters, send=b"\r"), *split(data, size)) == frames


def test_several_delimiters_need_send_and_none_may_be_empty():
    with pytest.raises(TypeError, match="send="):
        Delimited((b"\r", b"\n"))
    for delimiters in ((), (b"\r", b"")):
        with pytest.raises(ValueError, match="empty"):
            Delimited(delimiters, send=b"\r")


def test_empty_frames_are_kept_unless_skip_empty():
    assert frames_of(Delimited(b"\n"), b"\na\n\n") == [b"", b"a", b""]
    assert frames_of(Delimited(b"\n", skip_empty=True), b"\na\n\n") == [b"a"]


def test_a_size_of_zero_skips_one_byte():
    assert cut(Sized(length_second), [b"xy\2\3az"]) == ([(2, b"\2\3a")], b"xyz", b"")


@pytest.mark.parametrize("bad", [GOOD[:-1] + b"?", b"\2\xff", b"\2\4", GOOD[:3]])
def test_a_check_skips_damaged_frames_and_impossible_sizes(bad):
    assert cut(CHECKED, [bad + GOOD]) == ([(len(bad), GOOD)], bad, b"")


@pytest.mark.parametrize("size", [-1, 101, 1.5, "1"])
def test_without_a_check_an_impossible_size_is_an_error(size):
    assert cut(Sized(lambda _: size, max_frame=100), [b"a"])[2] is FramingError


def test_a_check_that_raises_is_a_framing_error():
    with pytest.raises(FramingError, match="check raised IndexError"):
        list(Sized(len, check=lambda frame: frame[9]).decoder().feed(b"a"))


def test_a_false_start_is_skipped_only_after_a_silence_and_for_a_whole_good_frame():
    assert frames_of(CHECKED, b"\2\x50" + GOOD) == []
    assert frames_of(CHECKED, b"\2\x50" + GOOD + GOOD, SILENCE) == [GOOD, GOOD]
    assert cut(CHECKED, [b"\2\x50" + GOOD[:3], SILENCE])[:2] == ([], b"")
    assert frames_of(CHECKED, b"\2\x50\2", SILENCE, GOOD[1:3], SILENCE, GOOD[3:], SILENCE) == [GOOD]


def test_without_a_check_a_silence_skips_nothing():
    assert cut(Sized(length_second), [b"\2\x50" + GOOD, SILENCE]) == ([], b"", b"\2\x50" + GOOD)


def test_a_start_of_unknown_size_hides_no_good_frame_behind_it():
    def size_of(buffer):  # As in Modbus RTU, where some functions have a long header.
        return None if buffer[0] == 9 and len(buffer) < 11 else length_second(buffer)

    assert frames_of(Sized(size_of, check=has_sum), b"\2\x50\x09" + GOOD, SILENCE) == [GOOD]


def test_a_good_frame_survives_a_silence_after_each_byte():
    pieces = [piece for byte in split(summed(b"\2\x09abc"), 1) for piece in (byte, SILENCE)]
    assert frames_of(CHECKED, *pieces) == [summed(b"\2\x09abc")]


def test_only_a_silence_ends_a_frame_of_silence():
    assert frames_of(Silence(1), b"a", b"b\n", SILENCE, SILENCE, b"c") == [b"ab\n"]
    assert cut(Silence(1, max_frame=2), [b"ab", b"c"])[2] is FramingError
    for seconds in (0, -1, inf):
        with pytest.raises(ValueError, match="seconds"):
            Silence(seconds)


def test_each_datagram_is_a_frame_with_a_position_of_its_own():
    frames = cut(Datagrams(), [b"a\nb", b"", b"", b"c"])[0]
    assert [frame for _, frame in frames] == [b"a\nb", b"", b"", b"c"]
    assert all(a < b for (a, _), (b, _) in pairwise(frames))


@pytest.mark.parametrize("framing", [CHECKED, Silence(1), Datagrams()])
def test_payloads_are_written_as_they_are_unless_delimited(framing):
    assert framing.encode(bytearray(b"a\n")) == b"a\n"
    with pytest.raises(TypeError, match="encode"):
        framing.encode("a")


class Foreign:
    """A user's framing, which counts the bytes that are copied out of it."""

    def __init__(self):
        self.copied = 0

    def decoder(self):
        self._lines = Delimited(b"\n").decoder()
        return self

    def feed(self, data):
        return self._lines.feed(data)

    @property
    def pending(self):
        self.copied += len(self._lines.pending)
        return self._lines.pending


@given(st.lists(st.sampled_from([b"\n", b"a", b"a" * 300])).map(b"".join), st.integers(1, 400))
def test_a_frame_of_a_users_decoder_never_seems_to_begin_later_than_it_did(data, size):
    seen, true = (cut(framing, split(data, size))[0] for framing in (Foreign(), Delimited(b"\n")))
    assert [frame for _, frame in seen] == [frame for _, frame in true]
    assert all(a <= b for (a, _), (b, _) in zip(seen, true, strict=True))


def test_a_long_frame_is_not_copied_out_of_a_users_decoder_for_each_piece():
    framing = Foreign()
    assert frames_of(framing, *split(b"a" * 100_000 + b"\n", 100)) == [b"a" * 100_000]
    assert framing.copied < 100_000


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("data", [b"\r" * 10_000, b"a\r\n" * 3_000], ids=["one", "many"])
def test_the_search_for_delimiters_passes_over_each_byte_a_few_times_at_most(data, size):
    def counting(buffer, at):
        match = search(buffer, at)
        passed.append((match.end() if match else len(buffer)) - at)
        return match

    cutter, passed = cutter_for(Delimited((b"\r\n", b"END"), send=b"")), []
    search, cutter._search = cutter._search, counting
    frames = [frame for piece in split(data, size) for frame in cutter.feed(piece)]
    assert len(frames) == data.count(b"\n")
    assert sum(passed) <= 3 * len(data)


@pytest.mark.parametrize("size", [1, 64, 8_000])
@pytest.mark.parametrize(
    "garbage",
    [Random(1).randbytes(8_000), b"\2" * 8_000, b"\2\x60" * 4_000, b"\3" + b"\2\5" * 4_000],
    ids=["random", "starts", "long starts", "behind a huge start"],
)
def test_garbage_costs_a_few_calls_for_each_byte_however_often_it_stalls(garbage, size):
    def size_of(buffer):
        calls.append(size_of)
        return 10_000 if buffer[0] == 3 else length_second(buffer)

    def check(frame):
        calls.append(check)
        return frame == GOOD

    calls, pieces = [], [p for piece in split(garbage + GOOD, size) for p in (piece, SILENCE)]
    assert frames_of(Sized(size_of, check=check), *pieces) == [GOOD]
    assert calls.count(size_of) <= 4 * len(garbage)
    assert calls.count(check) <= 2 * len(garbage)
