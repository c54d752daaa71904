from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_commands.devices import Delimited, FramingError, Sized
from trio_commands.devices._intake import Intake

framings = st.sampled_from(
    [
        Delimited(b"\1", max_frame=5),
        Delimited(b"\1\2", max_frame=5),
        Delimited(b"\1\1", max_frame=5),
        Sized(lambda buffer: buffer[1] if len(buffer) > 1 else None, max_frame=5),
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


class Metered(bytearray):
    """Counts the bytes that are searched or copied."""

    touched = 0

    def find(self, sub, start):
        self.touched += len(self) - start
        return super().find(sub, start)

    def __bytes__(self):
        self.touched += len(self)
        return bytes(memoryview(self))


@pytest.mark.parametrize("prompt", [None, b"> "])
@pytest.mark.parametrize("framing", [Delimited(b"\r\n"), Sized(lambda _: 2**20)])
async def test_a_megabyte_in_small_pieces_takes_linear_work(framing, prompt):
    intake = Intake(framing, is_event=lambda _: True)
    intake.prompt = prompt
    intake._decoder._buffer = buffer = Metered()
    data = framing.encode(b"x" * 2**20)
    for start in range(0, len(data), 64):
        intake.feed(data[start : start + 64], 0)
    assert len(intake.events.channel.receive_nowait()) == 2**20
    assert 0 < buffer.touched < 2 * len(data)
