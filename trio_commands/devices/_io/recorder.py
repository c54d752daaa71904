"""Keeping a recording for as long as a device is open."""

from __future__ import annotations

import logging
import os

from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._protocol.framing import Datagrams
from trio_commands.devices._recording import Happening, Header, Writer


class Recorder:
    """While its block is open, each call of `driver.record` adds an entry to the file at `path`.

    With no `path`, it does nothing.
    """

    def __init__(self, driver: Driver, path: str | os.PathLike[str] | None) -> None:
        self._driver = driver
        self._path = path
        settings = driver.core.settings
        self._header = Header(settings.concurrency, isinstance(settings.framing, Datagrams))
        self._began_at = driver.now()

    @enable_ki_protection
    async def __aenter__(self) -> None:
        if self._path is not None:
            self._writer = Writer(self._path, self._header, self._driver.name, self._warn)
            self._driver.record = self._record

    @enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        if self._path is not None:
            self._writer.close()

    def _record(self, event: Happening, data: bytes | None) -> None:
        self._writer.write(self._driver.now() - self._began_at, event, data)

    def _warn(self, error: OSError) -> None:
        text = f"recording has stopped, since writing to {self._path} failed with {describe(error)}"
        self._driver.logbook.log(logging.WARNING, "record", text)
