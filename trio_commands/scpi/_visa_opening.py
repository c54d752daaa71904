"""Opening a VISA resource, with no `ResourceManager`.

PyVISA has one manager for each backend, which the whole program shares. Closing it closes all its
resources, and PyVISA does so at the interpreter's exit, before a `ProcessorThread` runs `on_close`.
So each connection opens a VISA session of its own, which nothing else knows of.
"""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from pyvisa import VisaIOError, resources
from pyvisa.constants import AccessModes
from pyvisa.highlevel import VisaLibraryBase, open_visa_library
from pyvisa.resources import MessageBasedResource

from trio_commands.scpi._visa import Visa, refuse_byte_stream

OPEN_TIMEOUT = 5000  # In milliseconds. With PyVISA's 0, pyvisa-py gives a host 0.1 s to connect.


def open_resource(visa: Visa, closing: ExitStack) -> MessageBasedResource:
    library, name, attributes = _load(visa._backend), str(visa), dict(visa._attributes)
    mode = attributes.pop("access_mode", AccessModes.no_lock)
    timeout = attributes.pop("open_timeout", OPEN_TIMEOUT)
    try:
        session, _ = library.open_default_resource_manager()
        closing.callback(library.close, session)
        opened, status = library.open(session, name, mode, timeout)
        if status < 0:  # pyvisa-sim does not raise.
            raise VisaIOError(status)
    except Exception as error:  # pyvisa-py raises many kinds, and even a bare `Exception`.
        cure = "check the name, and that the instrument is on"
        raise OSError(f"cannot open {name}: {cure} ({error})") from error
    closing.callback(library.close, opened)
    info, _ = library.parse_resource_extended(session, name)
    refuse_byte_stream(info.resource_name or name)  # The name may have been an alias.
    interface = info.interface_type.name.upper()
    kind: Any = getattr(resources, f"{interface}Instrument", MessageBasedResource)
    resource: MessageBasedResource = kind(SimpleNamespace(visalib=library, session=session), name)
    resource.session = opened
    closing.callback(setattr, resource, "session", None)  # Or its finalizer would close it again.
    for key, value in attributes.items():
        if not hasattr(kind, key):
            raise TypeError(f"PyVISA's {kind.__name__} has no attribute {key!r}")
        setattr(resource, key, value)
    return resource


def _load(backend: str) -> VisaLibraryBase:
    try:
        return open_visa_library(backend)
    except (OSError, ValueError) as error:
        cure = "install pyvisa-py, or a maker's VISA library"
        raise OSError(f"PyVISA cannot load its backend {backend!r}: {cure} ({error})") from error
