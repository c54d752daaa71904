"""Request and reply over a real wire, never out of step."""

from trio_commands.devices._device import Device
from trio_commands.devices._exchange import Exchange
from trio_commands.devices._io.addresses import TCP, UDP
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._io.serial import Serial
from trio_commands.devices._io.transports import Connect
from trio_commands.devices._opening import DeviceOptions, open_device
from trio_commands.devices._protocol.cutters import Decoder, Framing
from trio_commands.devices._protocol.entries import FrameTest
from trio_commands.devices._protocol.errors import FramingError, OutOfStep
from trio_commands.devices._protocol.framing import (
    Datagrams,
    Delimited,
    Silence,
    Sized,
)
from trio_commands.devices._protocol.resync import AwaitReply, Marker, Reconnect, Resync, Tagged
from trio_commands.devices._protocol.vocabulary import DeviceState

__all__ = [
    "TCP",
    "UDP",
    "AwaitReply",
    "Connect",
    "ConnectionLost",
    "Datagrams",
    "Decoder",
    "Delimited",
    "Device",
    "DeviceOptions",
    "DeviceState",
    "Exchange",
    "FrameTest",
    "Framing",
    "FramingError",
    "Marker",
    "OutOfStep",
    "Reconnect",
    "Resync",
    "Serial",
    "Silence",
    "Sized",
    "Tagged",
    "open_device",
]
