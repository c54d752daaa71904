"""Modbus TCP, RTU and ASCII: a right value or an error. It needs the `modbus` extra."""

from trio_commands.modbus._adapter import adapt
from trio_commands.modbus._bus import Bus, open_modbus
from trio_commands.modbus._functions import ModbusError
from trio_commands.modbus._unit import Unit

__all__ = ["Bus", "ModbusError", "Unit", "adapt", "open_modbus"]
