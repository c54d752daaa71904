"""`Visa`, the address of an instrument that only PyVISA can reach. No I/O here."""

from __future__ import annotations

import re
from typing import Any, NoReturn

_SOCKET = re.compile(r"TCPIP\d*::\[?(.+?)\]?::(\d+)::SOCKET", re.IGNORECASE)
_SERIAL = re.compile(r"ASRL(.*?)(?:::INSTR)?|(COM\d+|/dev/.+)", re.IGNORECASE)
_REPLACED = {"timeout", "read_termination", "write_termination", "encoding", "query_delay"}


class Visa:
    """An instrument on USB, GPIB, VXI-11 or HiSLIP, as `connect` for `open_instrument`.

    ::

        async with open_instrument(Visa("TCPIP::192.0.2.7::INSTR"), on_close="OUTP OFF") as smu:
            print(await smu.query("MEAS:CURR?"))

    It needs the `visa` extra, which is PyVISA, and one of PyVISA's backends. Each open instrument
    has a thread that makes all its calls to PyVISA.

    Args:
        resource: A VISA resource name, such as `"GPIB::9::INSTR"`.
        backend: As for `pyvisa.ResourceManager`, such as `"@py"`. By default PyVISA chooses.
        attributes: As for PyVISA's `open_resource`, such as `chunk_size` or `open_timeout`.

    Raises:
        TypeError: An attribute is one that `open_instrument` replaces, such as `timeout`.
        ValueError: The resource is a raw socket or a serial port. Use `TCP` or `Serial` for those.
    """

    is_address = True

    def __init__(self, resource: str, backend: str = "", **attributes: Any) -> None:
        if not (isinstance(resource, str) and isinstance(backend, str)):
            raise TypeError(
                f'Visa takes strings, as in Visa("GPIB::9", "@py"): {resource, backend}'
            )
        if names := ", ".join(sorted(_REPLACED & attributes.keys())):
            raise TypeError(f"Visa takes no {names}: see open_instrument's watchdog and terminator")
        refuse_byte_stream(resource)
        self._resource, self._backend, self._attributes = resource, backend, attributes

    def __str__(self) -> str:
        return self._resource

    def __repr__(self) -> str:
        return f"Visa({self._resource!r}, {self._backend!r})"

    def __call__(self) -> NoReturn:
        raise TypeError(f"{self!r} needs open_instrument, which knows when a reply must be read")


def refuse_byte_stream(resource: str) -> None:
    """A socket or a serial port has no END signal, and we reach it better without VISA."""
    if (better := _native_address(resource)) is not None:
        raise ValueError(f"{resource} needs no VISA: use {better}, from trio_commands.devices")


def refuse_string(connect: object) -> None:
    if isinstance(connect, str):
        cure = f"Visa({connect!r})" if "::" in connect else "TCP(host, 5025), or Visa(resource)"
        raise TypeError(f"connect cannot be a string: use {_native_address(connect) or cure}")


def _native_address(resource: str) -> str | None:
    if found := _SOCKET.fullmatch(resource):
        return f"TCP({found[1]!r}, {found[2]})"
    if found := _SERIAL.fullmatch(resource):
        path = found[1] or found[2] or "0"  # VISA's port 3 is COM3 on Windows.
        return f"Serial({'COM' + path if path.isdigit() else path!r}, baudrate=...)"
    return None
