"""What can go wrong with a request, or with its reply.

The story of a failure quotes the first line of a fault's docstring.
"""

from __future__ import annotations

from dataclasses import dataclass

from hypothesis import strategies as st

from trio_commands._common.quantities import check_duration


@dataclass(frozen=True)
class Delay:
    """The reply comes `seconds` after its request, and holds back those behind it.

    Args:
        seconds: From the arrival of the request.
    """

    seconds: float

    def __post_init__(self) -> None:
        check_duration("seconds", self.seconds)


@dataclass(frozen=True)
class Drop:
    """The request is carried out, but its reply is lost."""


@dataclass(frozen=True)
class Split:
    """The first `at` bytes of the reply come at once, and the rest `seconds` later.

    Args:
        at: How many bytes come first.
        seconds: The pause.
    """

    at: int
    seconds: float

    def __post_init__(self) -> None:
        check_duration("seconds", self.seconds)


@dataclass(frozen=True)
class Disconnect:
    """The request is carried out, and the device hangs up instead of replying."""


@dataclass(frozen=True)
class Noise:
    """Some bytes come just before the reply.

    Args:
        data: The bytes, which are not framed.
    """

    data: bytes

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"Noise takes bytes, not {self.data!r}")


@dataclass(frozen=True)
class Corrupt:
    """One byte of the reply has all its bits flipped.

    Args:
        at: Which, counted modulo the reply's length on the wire.
    """

    at: int

    def __post_init__(self) -> None:
        if not isinstance(self.at, int):
            raise TypeError(f"Corrupt takes the index of a byte, not {self.at!r}")


@dataclass(frozen=True)
class Duplicate:
    """The reply comes twice."""


@dataclass(frozen=True)
class Deaf:
    """The request is lost on its way, so it is neither carried out nor in `received`."""


Fault = Delay | Drop | Split | Disconnect | Noise | Corrupt | Duplicate | Deaf


def check_fault(fault: object) -> Fault | None:
    if fault is not None and not isinstance(fault, Fault):
        raise TypeError(
            "a fault is Delay(s), Drop(), Split(at, s), Disconnect(), Noise(data), "
            f"Corrupt(at), Duplicate(), Deaf() or None, not {fault!r}"
        )
    return fault


def faults(*, max_seconds: float = 10, dirty: bool = False) -> st.SearchStrategy[Fault | None]:
    """A Hypothesis strategy of any fault, or None. It shrinks towards None and short delays.

    Args:
        max_seconds: The longest delay.
        dirty: Draw `Noise`, `Corrupt`, `Duplicate` and `Deaf` too. To survive those, a driver
            needs frames with a check and a tag, and a reply to every request.
    """
    check_duration("max_seconds", max_seconds)
    seconds = st.integers(1, 40).map(lambda fortieths: max_seconds * fortieths / 40)
    damage: list[st.SearchStrategy[Fault]] = [
        st.builds(Noise, st.binary(min_size=1, max_size=8)),
        st.builds(Corrupt, st.integers(0, 63)),
        st.builds(Duplicate),
        st.builds(Deaf),
    ]
    return st.one_of(
        st.none(),
        st.builds(Delay, seconds),
        st.builds(Drop),
        st.builds(Split, st.integers(1, 8), seconds),
        st.builds(Disconnect),
        *(damage if dirty else ()),
    )
