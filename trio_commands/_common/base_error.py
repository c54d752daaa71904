"""The base of all our errors. It has its own module, for code that must not import Trio."""

from __future__ import annotations

from typing import Any


class CommandError(Exception):
    """The base of this library's errors.

    Args:
        message: What went wrong.
        command: The `Command` concerned, or None if there is none, as in a chain. The error
            keeps this as its attribute `command`.
    """

    __module__ = "trio_commands"

    def __init_subclass__(cls, **options: Any) -> None:
        """Give each of our errors the module that exports it, for tracebacks, traces and pickles.

        An error of `trio_commands.devices._errors`, say, belongs to `trio_commands.devices`.
        """
        super().__init_subclass__(**options)
        if cls.__module__.startswith("trio_commands.") and not cls.__name__.startswith("_"):
            cls.__module__ = cls.__module__.partition("._")[0]

    def __init__(self, message: str, command: Any = None) -> None:
        super().__init__(message)
        self.command = command

    def __reduce__(self) -> tuple[Any, ...]:
        # A live command cannot leave its process, but its error may.
        # `__init__` is not called again, since a subclass may take other arguments than `args`.
        state = {**vars(self), "args": self.args, "command": None}
        return type(self).__new__, (type(self),), state
