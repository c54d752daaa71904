"""Compose steps: loops, choices, fan-out, rollback, nested chains and scoped variables."""

from trio_commands.chains._branches import Parallel, Race
from trio_commands.chains._builder import (
    BlockBuilder,
    ChainBuilder,
    ChoiceBuilder,
    TryBuilder,
    pipeline_builder,
    queue_builder,
)
from trio_commands.chains._choice import Choice
from trio_commands.chains._command import ChainCommand
from trio_commands.chains._context import Context, current_context
from trio_commands.chains._executor import CommandExecutor
from trio_commands.chains._failures import ChainInterrupted
from trio_commands.chains._fan_out import ParallelForEach
from trio_commands.chains._loops import ForEach, ForLoop, Loop, TimedLoop, WhileLoop
from trio_commands.chains._manual import Chain, manual
from trio_commands.chains._offloading import from_future, in_executor, in_thread, on_event_queue
from trio_commands.chains._run import ChainRun
from trio_commands.chains._structure import Handler, Predicate, Step
from trio_commands.chains._try_catch import TryCatch
from trio_commands.chains._wrappers import (
    background,
    conditional,
    logged,
    retry,
    wiretap,
    with_timeout,
)

__all__ = [
    "BlockBuilder",
    "Chain",
    "ChainBuilder",
    "ChainCommand",
    "ChainInterrupted",
    "ChainRun",
    "Choice",
    "ChoiceBuilder",
    "CommandExecutor",
    "Context",
    "ForEach",
    "ForLoop",
    "Handler",
    "Loop",
    "Parallel",
    "ParallelForEach",
    "Predicate",
    "Race",
    "Step",
    "TimedLoop",
    "TryBuilder",
    "TryCatch",
    "WhileLoop",
    "background",
    "conditional",
    "current_context",
    "from_future",
    "in_executor",
    "in_thread",
    "logged",
    "manual",
    "on_event_queue",
    "pipeline_builder",
    "queue_builder",
    "retry",
    "wiretap",
    "with_timeout",
]
