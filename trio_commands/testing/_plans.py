"""Which of a run's chances to take. No Trio here.

Most bugs need one or two disturbances, each at the right moment. A coin tossed at every chance
would crowd them all into the start of a long run. So the undisturbed run is counted first, and a
plan picks a few chances from that census. Each pick is made in one of three ways:

- Among all the chances of a kind, evenly. That finds what goes wrong on the hundredth poll.
- Among the lines of the user's code, evenly. That finds the one bad line beside a busy loop.
- Among the chances that the census never saw. Only another disturbance leads there: a timeout
  leads to a back-off, which can then be cancelled, or to a retry, which can then fail too.

A plan is made from a few bytes that Hypothesis draws at once. With a draw for each number, its
mutator would copy one over another, and most plans would repeat. The first bytes are switches, and
zero turns a pick off, so that shrinking leaves only the picks that the failure needs. The rest
seed the picks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from enum import Enum, auto
from random import Random
from typing import NamedTuple

MOST_PICKS = 4
PLAN_SIZE = MOST_PICKS + 3
HOW_MANY = (0, 1, 1, 1, 1, 1, 2, 2, 2, 3)  # With none, the order of tasks still varies.


class Kind(Enum):
    STALL = auto()
    CANCEL = auto()
    FAULT = auto()


class Moment(Enum):
    TIMER = auto()
    BEFORE_STEP = auto()
    AFTER_STEP = auto()
    ENTRY = auto()
    REQUEST = auto()


class Chance(NamedTuple):
    kind: Kind
    moment: Moment
    place: Hashable


class _Unseen(NamedTuple):
    """The chances of a kind that come at a new line, or else more often than in the census."""

    kind: Kind
    is_new_line: bool


Picks = dict[tuple[Hashable, int], float]  # The nth chance of a group, and the luck it is given.


class Plan:
    """For one run. With no picks it only counts, and its `census` is then for other plans."""

    def __init__(self, picks: Picks | None = None, known: Counter[Chance] | None = None) -> None:
        self.census = Counter[Chance]()
        self._picks = picks or {}
        self._known = known or Counter()
        self.counts = Counter[Hashable]()

    def strike(self, chance: Chance) -> float | None:
        """None to let it pass. Else a number from 0 to below 1, for any choice that remains."""
        self.census[chance] += 1
        luck = self._picks.get((chance, self.census[chance]))
        for group in self._groups_of(chance):
            self.counts[group] += 1
            luck = self._picks.get((group, self.counts[group]), luck)
        return luck

    def _groups_of(self, chance: Chance) -> list[Hashable]:
        groups: list[Hashable] = [chance.kind, (chance.kind, chance.moment)]
        if self.census[chance] > self._known[chance]:
            groups.append(_Unseen(chance.kind, False))
        if self.census[chance] == 1 and chance not in self._known:
            groups.append(_Unseen(chance.kind, True))
        return groups


def plan_from(drawn: bytes, census: Counter[Chance]) -> Plan:
    switches, random = drawn[:MOST_PICKS], Random(drawn[MOST_PICKS:])
    kinds = [kind for kind in Kind if any(chance.kind is kind for chance in census)]
    count = random.choice(HOW_MANY) if kinds else 0
    picks = [_pick_seen(random, random.choice(kinds), census) for _ in range(count)]
    if random.random() < 0.5:
        picks.append(_pick_unseen(random))
    lucky = [(pick, random.random()) for pick in picks]
    return Plan(dict(each for each, is_on in zip(lucky, switches, strict=False) if is_on), census)


def _pick_seen(random: Random, kind: Kind, census: Counter[Chance]) -> tuple[Hashable, int]:
    chances = [chance for chance in census if chance.kind is kind]
    if random.random() < 0.5:
        return kind, random.randint(1, sum(census[chance] for chance in chances))
    chance = random.choice(chances)
    visits = census[chance]  # A loop's first and last times round are unlike the others.
    return chance, random.choice([1, visits, random.randint(1, visits)])


def _pick_unseen(random: Random) -> tuple[Hashable, int]:
    """Nobody knows how many there will be, so the early ones are likeliest."""
    kind = random.choice([Kind.CANCEL, Kind.CANCEL, Kind.FAULT, Kind.STALL])
    mean = 0.7 if kind is Kind.FAULT else 2.5  # A request takes several steps.
    return _Unseen(kind, random.random() < 0.7), 1 + int(random.expovariate(1 / mean))
