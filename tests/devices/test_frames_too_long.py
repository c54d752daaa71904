"""The error for a frame that is too long keeps its decoder alive, so the bytes must be freed."""

import pytest

from trio_commands.devices import Delimited, FramingError, Silence, Sized


@pytest.mark.parametrize(
    "framing",
    [Delimited(b"\n", max_frame=9), Sized(lambda _: None, max_frame=9), Silence(1, max_frame=9)],
)
def test_a_frame_that_is_too_long_is_not_kept(framing):
    decoder = framing.decoder()
    with pytest.raises(FramingError, match=r"begins b'x+' is longer than max_frame=9"):
        list(decoder.feed(b"x" * 10))
    assert decoder.pending == b""
