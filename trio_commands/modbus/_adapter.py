"""`adapt`: a unit or a bus, as the libraries that are built on modbus-connection expect it."""

from __future__ import annotations

import importlib
from collections.abc import Awaitable, Callable
from copy import copy
from functools import cache, partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import trio

from trio_commands import CommandError, CommandTimeoutError, ProcessorThread
from trio_commands.devices import ConnectionLost, Device, DeviceState, FramingError, OutOfStep
from trio_commands.modbus._bus import Bus
from trio_commands.modbus._functions import ModbusError, Question
from trio_commands.modbus._lines import Options, is_urgent, nested, one_command
from trio_commands.modbus._unit import Unit

CONNECTED = (DeviceState.READY, DeviceState.OUT_OF_STEP)


def adapt(unit: Unit | Bus, thread: ProcessorThread | None = None) -> Any:
    """Give a unit to Home Assistant's `modbus-connection`, or to a device library built on that.

    Its register maps, and the libraries that do not call asyncio, then run on Trio unchanged::

        meter = Meter(adapt(bus.unit(1)))
        await meter.async_update()

    Args:
        unit: From `Bus.unit`. For a library that chooses its units itself, give the `Bus`.
        thread: To await the result from asyncio, the `ProcessorThread` that has opened the bus.

    Returns:
        A `ModbusUnit` or, for a bus, a connection whose `for_unit` gives those. A unit raises that
        package's errors, with ours as their causes. Its nine rare functions, such as
        `read_file_record`, raise `NotImplementedError`.

    Raises:
        ImportError: `modbus-connection` is missing. It needs Python 3.12 or later.
        TypeError: `unit` is neither a `Unit` nor a `Bus`.
    """
    if not isinstance(unit, (Unit, Bus)):
        raise TypeError(f"adapt takes a Bus, or a unit from bus.unit(address), not {unit!r}")
    try:
        errors = importlib.import_module("modbus_connection")
    except ImportError as error:
        raise ImportError("adapt needs the modbus-connection package, and Python 3.12") from error
    if isinstance(unit, Bus):
        return _Connection(unit, thread, errors)
    return _Adapter(unit, thread, errors)


class _Watcher:
    """Observes a device for all its adapters. It costs each request a little, so it starts late."""

    def __init__(self, device: Device) -> None:
        self.opened_at = self.busy_at = trio.current_time()  # Or earlier, for all we know.
        self.on_loss: dict[object, Callable[[], object]] = {}
        self.is_connected = device.state in CONNECTED
        device.processor.add_observer(self._observe)

    def _observe(self, event: Any) -> None:
        if event.kind.name in ("SENT", "RECEIVED", "DISCARDED"):
            self.busy_at = event.time
        elif isinstance(state := event.detail, DeviceState):
            was_connected, self.is_connected = self.is_connected, state in CONNECTED
            if not was_connected:
                self.opened_at = event.time
            elif state is DeviceState.CONNECTING:
                for callback in list(self.on_loss.values()):
                    callback()


_watchers = WeakKeyDictionary[Device, _Watcher]()


def _watcher_of(device: Device) -> _Watcher:
    if device not in _watchers:
        _watchers[device] = _Watcher(device)
    return _watchers[device]


class _Link:
    """What their units and their connections have in common."""

    def __init__(self, device: Device, thread: ProcessorThread | None, errors: Any) -> None:
        self._device = device
        self._thread = thread
        self._errors = errors

    @property
    def connected(self) -> bool:
        return self._device.state in CONNECTED

    def on_connection_lost(self, callback: Callable[[], object]) -> Callable[[], object]:
        if self._thread is None:
            watcher = _watcher_of(self._device)
        else:
            import asyncio  # Only here, since it takes long to load.

            watcher = self._thread.call(_watcher_of, self._device)
            callback = partial(asyncio.get_running_loop().call_soon_threadsafe, callback)
        watcher.on_loss[key := object()] = callback
        return partial(watcher.on_loss.pop, key, None)

    async def disconnect(self) -> None:
        async def reconnect() -> None:
            await trio.lowlevel.checkpoint()
            _watcher_of(self._device).is_connected = False  # So this does not count as a loss.
            self._device.reconnect()

        await self._call(reconnect)

    async def _call(self, method: Callable[..., Awaitable[Any]], *args: Any, **named: Any) -> Any:
        call = partial(method, *args, **named)
        try:
            return await (call() if self._thread is None else self._thread.acall(call))
        except (CommandError, trio.ClosedResourceError) as error:
            raise self._translate(error) from error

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


class _Connection(_Link):
    def __init__(self, bus: Bus, thread: ProcessorThread | None, errors: Any) -> None:
        super().__init__(bus.device, thread, errors)
        # One adapter for each unit, so that what a library has required of a unit is kept.
        self.for_unit = cache(lambda unit_id: _Adapter(bus.unit(unit_id), thread, errors))


class _Adapter(_Link):
    """Their unit. It is also the line of our unit, so that it can add their timing to each call."""

    def __init__(self, unit: Unit, thread: ProcessorThread | None, errors: Any) -> None:
        super().__init__(unit.device, thread, errors)
        self._unit = unit
        self._timeout = self._spacing = self._connect_delay = 0.0
        timed_unit = copy(unit)
        timed_unit._line = self
        for name in set(dir(errors.ModbusUnit)) - set(dir(self)):  # The functions of Modbus.
            if not name.startswith("_"):
                setattr(self, name, partial(self._call, getattr(timed_unit, name, _rare_function)))

    def require_timeout(self, seconds: float | None) -> None:
        self._timeout = _duration(seconds)

    def set_message_spacing(self, seconds: float) -> None:
        self._spacing = _duration(seconds)

    def require_connect_delay(self, seconds: float | None) -> None:
        self._connect_delay = _duration(seconds)

    async def ask(self, unit: int, question: Question, options: Options) -> bytes:
        line = self._unit._line
        options = options | {"watchdog": max(self._timeout, self._unit._watchdog)}
        if self._spacing:
            options["delay_before_next"] = self._spacing
        if is_urgent(options) or not (self._spacing or self._connect_delay):
            return await line.ask(unit, question, options)
        watcher = _watcher_of(self._device)
        async with one_command(self._device, options):
            quiet_at = watcher.busy_at + self._spacing
            await trio.sleep_until(max(quiet_at, watcher.opened_at + self._connect_delay))
            return await line.ask(unit, question, nested(options))


async def _rare_function(*args: object, **named: object) -> NoReturn:
    raise NotImplementedError("adapt leaves out this rare function: use Unit.request")


def _duration(seconds: float | None) -> float:
    if not (seconds or 0) >= 0:
        raise ValueError(f"seconds must be 0 or more, not {seconds!r}")
    return seconds or 0
