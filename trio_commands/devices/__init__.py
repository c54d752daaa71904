"""Request and reply over a byte stream, never out of step."""

from trio_commands.devices._device import Device
from trio_commands.devices._exchange import Exchange
from trio_commands.devices._framing import Decoder, Delimited, Framing, FramingError, Sized
from trio_commands.devices._opening import open_device
from trio_commands.devices._resync import AwaitReply, Marker, Reconnect, Tagged

__all__ = [
    "AwaitReply",
    "Decoder",
    "Delimited",
    "Device",
    "Exchange",
    "Framing",
    "FramingError",
    "Marker",
    "Reconnect",
    "Sized",
    "Tagged",
    "open_device",
]
