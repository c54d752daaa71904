"""`Unit`: what users call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack

from trio_commands import CommandOptions, CommandTimeoutError
from trio_commands.devices import ConnectionLost, Device
from trio_commands.modbus import _functions as functions
from trio_commands.modbus._functions import REFUSED, Question, bits_in, registers_in
from trio_commands.modbus._lines import Line, Options, follow_up, is_urgent
from trio_commands.modbus._overtaking import WriteOrder
from trio_commands.modbus._structs import layout_of


class BusSettings(NamedTuple):
    """What all the units of a bus have in common."""

    device: Device
    line: Line
    writes: WriteOrder
    watchdog: float
    read_retries: int


class Unit:
    """One unit on a bus. Get one from `Bus.unit`.

    Addresses start at 0, so a manual's holding register 40001 is address 0. Every method takes
    `CommandOptions`, and reads are `read_only`. Every method may raise:

    - `ValueError`, if an argument is outside the standard's range. Nothing is sent.
    - `TypeError`, if values come in a dict, a set or a string, or registers come as bytes.
    - `ModbusError`, if the unit refuses.
    - `CommandCancelled`, if a write was still waiting when a later, urgent write to this unit was
      called. It is not sent, since it could undo that write.
    - `FramingError`, if a reply on TCP does not fit its request, or a serial adapter echoes.
    - Any other `CommandError`, as `Device.request` does.

    Attributes:
        address: The unit's own address.
        device: The `Device` of its bus.
    """

    def __init__(
        self, bus: BusSettings, address: int, word_order: str, options: CommandOptions
    ) -> None:
        self.address = address
        self.device = bus.device
        self._line = bus.line
        self._writes = bus.writes
        self._watchdog = options.get("watchdog", bus.watchdog)
        self._read_retries = bus.read_retries
        self._word_order = word_order
        self._options = options

    def __repr__(self) -> str:
        return f"<Unit {self.address} of {self.device.processor.name!r}>"

    async def read_coils(
        self, address: int, count: int, **options: Unpack[CommandOptions]
    ) -> list[bool]:
        """Function 1: `count` coils from `address`, at most 2,000. It takes `options`."""
        question = functions.read_bits("read_coils", 1, address, count)
        return bits_in(await self._ask(question, options), count)

    async def read_discrete_inputs(
        self, address: int, count: int, **options: Unpack[CommandOptions]
    ) -> list[bool]:
        """Function 2: `count` inputs from `address`, at most 2,000. It takes `options`."""
        question = functions.read_bits("read_discrete_inputs", 2, address, count)
        return bits_in(await self._ask(question, options), count)

    async def read_holding_registers(
        self, address: int, count: int, **options: Unpack[CommandOptions]
    ) -> list[int]:
        """Function 3: `count` registers from `address`, at most 125. It takes `options`."""
        question = functions.read_registers("read_holding_registers", 3, address, count)
        return registers_in(await self._ask(question, options))

    async def read_input_registers(
        self, address: int, count: int, **options: Unpack[CommandOptions]
    ) -> list[int]:
        """Function 4: `count` registers from `address`, at most 125. It takes `options`."""
        question = functions.read_registers("read_input_registers", 4, address, count)
        return registers_in(await self._ask(question, options))

    async def write_coil(
        self, address: int, value: bool, **options: Unpack[CommandOptions]
    ) -> None:
        """Function 5: set the coil at `address` to `value`. It takes `options`."""
        await self._ask(functions.write_coil(address, value), options)

    async def write_register(
        self, address: int, value: int, **options: Unpack[CommandOptions]
    ) -> None:
        """Function 6: set the register at `address` to `value`, 0 to 65535. It takes `options`."""
        await self._ask(functions.write_register(address, value), options)

    async def write_coils(
        self, address: int, values: Iterable[bool], **options: Unpack[CommandOptions]
    ) -> None:
        """Function 15: set coils from `address` to `values`, at most 1,968. It takes `options`."""
        await self._ask(functions.write_coils(address, values), options)

    async def write_registers(
        self, address: int, values: Iterable[int], **options: Unpack[CommandOptions]
    ) -> None:
        """Function 16: set registers from `address` to `values`, up to 123. It takes `options`."""
        await self._ask(functions.write_registers(address, values), options)

    async def mask_write_register(
        self, address: int, and_mask: int, or_mask: int, **options: Unpack[CommandOptions]
    ) -> None:
        """Function 22: change some bits of a register.

        Args:
            address: Of the register.
            and_mask: The bits to keep.
            or_mask: The new values of the other bits.
            options: See `CommandOptions`.
        """
        await self._ask(functions.mask_write_register(address, and_mask, or_mask), options)

    async def read_write_registers(
        self,
        read_address: int,
        read_count: int,
        write_address: int,
        write_values: Iterable[int],
        **options: Unpack[CommandOptions],
    ) -> list[int]:
        """Function 23: write some registers, and then read some. It counts as a write.

        Args:
            read_address: Of the first register to read.
            read_count: At most 125.
            write_address: Of the first register to write.
            write_values: At most 121.
            options: See `CommandOptions`.
        """
        arguments = read_address, read_count, write_address, write_values
        return registers_in(await self._ask(functions.read_write_registers(*arguments), options))

    async def read_struct(
        self, address: int, format: str, *, input: bool = False, **options: Unpack[CommandOptions]
    ) -> tuple[Any, ...]:
        """Read floats, signed or long numbers, or strings, in one request.

        Args:
            address: Of the first register.
            format: That of `struct`, read as if it began with `>`, such as `"ff"` or `"h2xI"`. It
                must fill whole registers.
            input: Read input registers (function 4), and not holding registers (function 3).
            options: See `CommandOptions`.
        """
        layout = layout_of(format, self._word_order)
        question = functions.read_registers("read_struct", 4 if input else 3, address, layout.count)
        return layout.unpack((await self._ask(question, options))[2:])

    async def write_struct(
        self, address: int, format: str, *values: Any, **options: Unpack[CommandOptions]
    ) -> None:
        """Write floats, signed or long numbers, or strings, in one request (function 16).

        Args:
            address: Of the first register.
            format: As for `read_struct`, but it may not skip a whole register with `x`.
            values: One for each item of the format.
            options: See `CommandOptions`.
        """
        registers = registers_in(layout_of(format, self._word_order).pack(values), start=0)
        await self._ask(functions.write_registers(address, registers), options)

    async def request(
        self,
        function: int,
        data: bytes,
        *,
        reply_size: int | None = None,
        **options: Unpack[CommandOptions],
    ) -> bytes:
        """Any other function. It gives all of the reply after the function's code.

        It counts as a write, unless you give `read_only=True`::

            identity = await unit.request(43, bytes([14, 1, 0]), read_only=True)
            await pzem.request(0x42, b"", reply_size=0)

        Args:
            function: From 1 to 127.
            data: What follows the function's code in the request.
            reply_size: How many bytes follow the code in the reply. RTU needs this for a vendor's
                own function, unless that reply begins with a count of bytes.
            options: See `CommandOptions`.
        """
        return (await self._ask(functions.other(function, data, reply_size), options))[1:]

    async def _ask(self, question: Question, given: CommandOptions) -> bytes:
        name = f"{question.name} of unit {self.address}"
        options: Options = {"name": name, "read_only": question.is_read, **self._options, **given}
        if not options["read_only"]:
            options["before_write"] = self._writes.join(self.address, is_urgent=is_urgent(options))
        retries = self._read_retries if question.is_read else 0
        while True:
            try:
                reply = await self._line.ask(self.address, question, options)
                break
            except (CommandTimeoutError, ConnectionLost) as error:
                got_a_turn = isinstance(error, ConnectionLost) or error.command.started
                if not (retries and got_a_turn) or is_urgent(options):
                    raise
                retries, options = retries - 1, follow_up(options)
        if reply[0] & REFUSED:
            raise question.refusal(self.address, code=reply[1])
        return reply
