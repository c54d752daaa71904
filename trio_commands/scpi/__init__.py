"""SCPI instruments on a socket, a serial port or VISA: never the answer to another query."""

from trio_commands.scpi._instrument import Instrument
from trio_commands.scpi._opening import open_instrument
from trio_commands.scpi._visa import Visa

__all__ = ["Instrument", "Visa", "open_instrument"]
