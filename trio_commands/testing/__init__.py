"""Property-test Trio code in virtual time. Needs the `testing` extra."""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    error.add_note("trio_commands.testing needs the `testing` extra of trio-commands")
    raise

from trio_commands.testing._cancel_everywhere import cancel_everywhere
from trio_commands.testing._explore import explore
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
from trio_commands.testing._trial import Trial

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
    "Trial",
    "TrioStateMachine",
    "cancel_everywhere",
    "check_invariants",
    "explore",
    "faults",
    "initialize",
    "invariant",
    "rule",
]
