"""A web service that queues deployments. Each reaches all its hosts, or is rolled back.

    python examples/deploy_service.py FOLDER [PORT]
    curl -X POST 127.0.0.1:8000/deploy/v2       gives the job's number
    curl -X POST 127.0.0.1:8000/jobs/0/pause    or resume, or cancel
    curl 127.0.0.1:8000/jobs/0                  gives its state and position

A "host" here is a file in FOLDER, which a subprocess writes. For real hosts, run ssh instead.
"""

import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import trio
from hypercorn import Config
from hypercorn.trio import serve
from quart import abort
from quart_trio import QuartTrio

from trio_commands import CommandProcessor, open_processor
from trio_commands.chains import (
    ChainCommand,
    CommandExecutor,
    Context,
    ParallelForEach,
    pipeline_builder,
    retry,
)

HOSTS = ["web1", "web2", "web3"]
SLOW_WRITE = "import sys, time; time.sleep(0.3); open(sys.argv[1], 'w').write(sys.argv[2])"
Install = Callable[[str, str], Awaitable[object]]  # It puts a version on a host.


async def install_in(folder: Path, host: str, version: str) -> None:
    await trio.run_process([sys.executable, "-c", SLOW_WRITE, folder / host, version])


def deployment(install: Install, live: str = "v1") -> CommandExecutor:
    """Deployments take turns, so `live` needs no lock."""

    async def push(ctx: Context) -> None:
        await install(ctx["host"], ctx["version"])

    async def restore(ctx: Context) -> None:
        await install(ctx["host"], ctx["before"])

    def go_live(ctx: Context, which: str) -> None:
        nonlocal live
        live = ctx[which]

    return (
        pipeline_builder("deploy")
        .exec(lambda ctx: live, store_as="before", name="note the version")
        .do_try()
            .loop(ParallelForEach("host", HOSTS, concurrency=2))
                .exec(retry(push, on=CalledProcessError, jitter=0.1))
            .end()
            .exec(partial(go_live, which="version"))
        .do_rollback()
            .exec(partial(go_live, which="before"))
            .loop(ParallelForEach("host", HOSTS))
                .do_try()  # Without a catch, one dead host would cancel the others' rollbacks.
                    .exec(retry(restore, on=CalledProcessError))
                .do_catch(CalledProcessError)
                    .exec(lambda ctx: print(ctx["host"], "was not restored", file=sys.stderr))
                .end()
            .end()
        .end()
        .build()
    )  # fmt: skip


def make_app(processor: CommandProcessor, deploy: CommandExecutor) -> QuartTrio:
    app, jobs = QuartTrio(__name__), list[ChainCommand]()

    @app.post("/deploy/<version>")
    async def queue(version: str) -> dict[str, int]:
        jobs.append(processor.enqueue_nowait(deploy.command({"version": version}), time_limit=3600))
        return {"job": len(jobs) - 1}

    @app.get("/jobs/<int:number>")
    @app.post("/jobs/<int:number>/<any(pause, resume, cancel):action>")
    async def steer(number: int, action: str | None = None) -> dict[str, Any]:
        job = jobs[number] if number < len(jobs) else abort(404)
        if action is not None:
            getattr(job, action)()
        return {"state": job.state.name, "position": job.position}

    return app


async def main(folder: str, port: str = "8000") -> None:
    config = Config.from_mapping(bind=[f"127.0.0.1:{port}"])
    deploy = deployment(partial(install_in, Path(folder)))
    # By itself, SIGTERM would end the process at once, with no rollback.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_processor(watchdog=30, name="deployments") as processor:
            await serve(make_app(processor, deploy), config, shutdown_trigger=signals.__anext__)
            processor.halt("the service is stopping")  # Leaving the block waits for the rollback.


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
