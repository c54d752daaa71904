"""`adapt`: a unit as the libraries that are built on modbus-connection expect it."""

from __future__ import annotations

import importlib
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from trio_commands import CommandError, CommandTimeoutError
from trio_commands.devices import ConnectionLost, DeviceState, FramingError, OutOfStep
from trio_commands.modbus._functions import ModbusError
from trio_commands.modbus._unit import Unit

SHARED_METHODS = (
    "read_coils",
    "read_discrete_inputs",
    "read_holding_registers",
    "read_input_registers",
    "write_coil",
    "write_register",
    "write_coils",
    "write_registers",
    "mask_write_register",
    "read_write_registers",
)


def adapt(unit: Unit) -> Any:
    """Give a unit to Home Assistant's `modbus-connection`, or to a device library built on that.

    Its register maps, and the libraries that do not call asyncio, then run on Trio unchanged::

        meter = Meter(adapt(bus.unit(1)))
        await meter.async_update()

    Args:
        unit: From `Bus.unit`.

    Returns:
        An object with the unit's ten standard methods, `connected`, `require_timeout` and
        `set_message_spacing`. It raises that package's errors, with ours as their causes.

    Raises:
        ImportError: `modbus-connection` is missing. It needs Python 3.12 or later.
    """
    try:
        errors = importlib.import_module("modbus_connection")
    except ImportError as error:
        raise ImportError("adapt needs the modbus-connection package, and Python 3.12") from error
    return _Adapter(unit, errors)


class _Adapter:
    def __init__(self, unit: Unit, errors: Any) -> None:
        self._unit = unit
        self._errors = errors
        self._options: dict[str, float] = {}
        for name in SHARED_METHODS:
            setattr(self, name, self._with_their_errors(getattr(unit, name)))

    @property
    def connected(self) -> bool:
        return self._unit.device.state in (DeviceState.READY, DeviceState.OUT_OF_STEP)

    def require_timeout(self, seconds: float | None) -> None:
        self._options["watchdog"] = max(seconds or 0, self._unit._watchdog)

    def set_message_spacing(self, seconds: float) -> None:
        self._options["delay_before_next"] = seconds
        if not seconds:  # The bus's own pause applies again.
            del self._options["delay_before_next"]

    def _with_their_errors(self, method: Callable[..., Awaitable[Any]]) -> object:
        async def call(*args: Any, **keywords: Any) -> Any:
            try:
                return await method(*args, **keywords, **self._options)
            except (CommandError, trio.ClosedResourceError) as error:
                raise self._translate(error) from error

        return call

    def _translate(self, error: Exception) -> BaseException:
        """A resting unit must look like a timeout, since a dead link ends their whole poll."""
        errors, cause = self._errors, error.__cause__
        if isinstance(error, ModbusError):
            return errors.ModbusExceptionError.from_code(error.code, str(error))  # type: ignore[no-any-return]
        kind: type[Exception] = errors.ModbusError
        if isinstance(error, CommandTimeoutError) or isinstance(cause, OutOfStep):
            kind = errors.ModbusTimeoutError
        elif isinstance(error, ConnectionLost) or isinstance(cause, ConnectionLost):
            kind = errors.ModbusConnectionError
        elif isinstance(error, FramingError):
            kind = errors.ModbusProtocolError
        elif isinstance(error, trio.ClosedResourceError):
            kind = errors.ClientClosedError
        return kind(str(error))
