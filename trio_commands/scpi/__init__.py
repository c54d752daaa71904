"""SCPI instruments on a raw socket or a serial port: never the answer to another query."""

from trio_commands.scpi._instrument import Instrument
from trio_commands.scpi._opening import open_instrument

__all__ = ["Instrument", "open_instrument"]
