"""The one error of devices that needs Trio."""

from __future__ import annotations

import trio

from trio_commands._common.base_error import CommandError


class ConnectionLost(CommandError, trio.BrokenResourceError):
    """The connection ended, or the device was reset. The request may have been carried out."""
