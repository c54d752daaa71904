"""Property-test Trio code in virtual time. Needs the `testing` extra."""

from trio_commands.testing._cancel_everywhere import cancel_everywhere
from trio_commands.testing._fake_device import FakeDevice
from trio_commands.testing._faults import (
    Corrupt,
    Deaf,
    Delay,
    Disconnect,
    Drop,
    Duplicate,
    Fault,
    Noise,
    Split,
    faults,
)
from trio_commands.testing._invariants import check_invariants
from trio_commands.testing._machine import TrioStateMachine, initialize, invariant, rule

__all__ = [
    "Corrupt",
    "Deaf",
    "Delay",
    "Disconnect",
    "Drop",
    "Duplicate",
    "FakeDevice",
    "Fault",
    "Noise",
    "Split",
    "TrioStateMachine",
    "cancel_everywhere",
    "check_invariants",
    "faults",
    "initialize",
    "invariant",
    "rule",
]
