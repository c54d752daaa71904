"""The errors of devices."""

from __future__ import annotations

from trio_commands._common.base_error import CommandError


class FramingError(CommandError):
    """The bytes from the device cannot be cut into frames, or a reply may have lost one."""


class OutOfStep(CommandError):
    """The cause of a `RecoveryError`: the device is connected, but is not ready for a request."""


class Broken(Exception):
    """The core's word for `ConnectionLost`, which is what users get."""


def as_framing_error(error: Exception) -> FramingError:
    if isinstance(error, FramingError):
        return error.with_traceback(None)  # Its traceback would keep the bytes alive.
    wrapped = FramingError(f"the framing's decoder raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def preview(data: bytes | bytearray) -> str:
    return repr(bytes(data[:40])) + ("..." if len(data) > 40 else "")
