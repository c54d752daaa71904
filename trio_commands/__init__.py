"""Async work on Trio: one operation at a time, each timed out, always cleaned up."""

from trio_commands._common.base_error import CommandError
from trio_commands._common.errors import (
    CommandAborted,
    CommandCancelled,
    CommandTimeoutError,
    Halted,
    RecoveryError,
)
from trio_commands._polling import Poll, Reading, open_poll
from trio_commands._pool import CommandPool
from trio_commands._processor.lifetime import (
    ProcessorOptions,
    open_processor,
    open_queue,
    serve_processor,
)
from trio_commands._processor.processor import CommandProcessor, ProcessorStatistics
from trio_commands._processor.reserve import reserve
from trio_commands._processor.rules.options import BlockOptions, CommandOptions
from trio_commands._processor.rules.state import State
from trio_commands._processor.running.command import Command, current_command
from trio_commands._processor.running.kinds import CallbackCommand, LambdaCommand
from trio_commands._threads.entered import ThreadBlock
from trio_commands._threads.thread import ProcessorThread
from trio_commands._together import open_all
from trio_commands._will import Will, last_will

__all__ = [
    "BlockOptions",
    "CallbackCommand",
    "Command",
    "CommandAborted",
    "CommandCancelled",
    "CommandError",
    "CommandOptions",
    "CommandPool",
    "CommandProcessor",
    "CommandTimeoutError",
    "Halted",
    "LambdaCommand",
    "Poll",
    "ProcessorOptions",
    "ProcessorStatistics",
    "ProcessorThread",
    "Reading",
    "RecoveryError",
    "State",
    "ThreadBlock",
    "Will",
    "current_command",
    "last_will",
    "open_all",
    "open_poll",
    "open_processor",
    "open_queue",
    "reserve",
    "serve_processor",
]
