"""Checked by mypy, never run. An `ignore` that is not needed is an error, so each is a test."""

from concurrent.futures import Future
from typing import assert_type

from trio_commands import Command, CommandPool, CommandProcessor, ProcessorThread
from trio_commands.chains import ChainCommand, CommandExecutor, Context, ForEach, pipeline_builder
from trio_commands.devices import TCP, Delimited, Device, open_device


async def show(number: int) -> str:
    return str(number)


class Read(Command[float]):
    name = "read"
    watchdog = 2

    async def on_execute(self) -> float:
        return 1.0

    async def on_post_processing(self) -> None:
        pass


async def use(processor: CommandProcessor, thread: ProcessorThread, device: Device) -> None:
    assert_type(await processor.run(show, 1, priority=1), str)
    assert_type(await processor.run(Read()), float)
    assert_type((await processor.enqueue(show, 1)).unwrap(), str)
    assert_type(processor.enqueue_nowait(Read()), Read)
    assert_type(await processor.enqueue(CommandExecutor().command()), ChainCommand)
    assert_type(await processor.run(CommandExecutor().command()), Context)
    assert_type(processor.enqueue_from_thread(show, 1), Future[str])
    assert_type(thread.submit(show, 1), Future[str])
    assert_type(await CommandPool(Read, 1).acquire(), Read)
    assert_type(await device.request(b"", watchdog=1), bytes)
    await processor.run(show, "1")  # type: ignore[arg-type]
    await processor.run(show)  # type: ignore[arg-type, call-arg]
    await processor.run(show, 1, timeout=1)  # type: ignore[call-overload]
    await device.request("text")  # type: ignore[arg-type]


class Bath:
    def __init__(self, device: Device) -> None:
        self.device = device


async def open_them(address: TCP, lines: Delimited) -> None:
    async with open_device(address, lines, watchdog=1, on_close=lambda d: d.send(b"")) as device:
        assert_type(device, Device)
    async with open_device(address, lines, watchdog=1, driver=Bath) as bath:
        assert_type(bath, Bath)
    open_device(address, lines, watchdog=1, driver=Bath, on_close=lambda b: b.send(b""))  # type: ignore[attr-defined]


def build() -> None:
    choice = pipeline_builder().do_try().loop(ForEach("n", [1])).choice()
    attempt = choice.when(len).exec(len).end().otherwise().end().end().end()
    assert_type(attempt.do_catch(OSError).do_finally().end().build(), CommandExecutor)
    attempt.build()  # type: ignore[attr-defined]
    choice.exec(len)  # type: ignore[attr-defined]
    attempt.end().end()  # type: ignore[attr-defined]
