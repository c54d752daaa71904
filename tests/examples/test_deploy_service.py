"""The service for real, and then its chain with fake hosts in virtual time."""

import json
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from subprocess import CalledProcessError

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition

from deploy_service import HOSTS, deployment, make_app
from simulators import HOST, free_port
from tests.examples.helpers import EXAMPLES
from trio_commands import State, open_processor
from trio_commands.testing import TrioStateMachine, explore, initialize, invariant, rule


def until(condition):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")
def test_the_real_service_deploys_and_rolls_back_when_cancelled_or_stopped(tmp_path):
    def call(path, data=b""):
        with direct.open(f"http://{HOST}:{port}{path}", data, timeout=60) as response:
            return json.load(response)

    def versions():
        return [(tmp_path / host).read_text() for host in HOSTS]

    def deploy_to_two_hosts(version):
        job = f"/jobs/{call(f'/deploy/{version}')['job']}"
        until(lambda: "pass 2" in str(call(job, None)["position"]))
        call(f"{job}/pause")
        until(lambda: versions() == [version, version, "v2"])
        return job

    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, EXAMPLES / "deploy_service.py", tmp_path, str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            until(lambda: call("/deploy/v2") == {"job": 0})
            until(lambda: call("/jobs/0", None)["state"] == "FINISHED")
            assert versions() == ["v2"] * 3
            call(f"{(job := deploy_to_two_hosts('v3'))}/cancel")
            until(lambda: call(job, None)["state"] == "CANCELLED")
            assert versions() == ["v2"] * 3
            deploy_to_two_hosts("v4")
            service.send_signal(signal.SIGTERM)
            assert "Traceback" not in service.communicate(timeout=60)[1]
        finally:
            service.kill()
    assert (service.returncode, versions()) == (0, ["v2"] * 3)


class FakeHosts(dict):
    """The version of each host. "bad" cannot be put on the last, and "hangs" never gets there."""

    def __init__(self):
        super().__init__(dict.fromkeys(HOSTS, "v1"))

    async def install(self, host, version):
        self[host] = "half installed"
        await trio.sleep(999 if (host, version) == (HOSTS[-1], "hangs") else 1)
        if (host, version) == (HOSTS[-1], "bad"):
            raise CalledProcessError(1, "install")
        self[host] = version


def test_all_hosts_have_one_version_wherever_a_deployment_is_cancelled():
    async def scenario(trial):
        deploy = deployment((hosts := FakeHosts()).install)
        async with open_processor(watchdog=5) as processor:
            with trial.cancellable():
                await processor.run(deploy.command({"version": "v2"}))
            [version] = set(hosts.values())
            with pytest.raises(ExceptionGroup):
                await processor.run(deploy.command({"version": "bad"}))
        assert set(hosts.values()) == {version}

    explore(scenario, runs=60, seed=1)


async def test_a_dead_host_does_not_keep_the_others_from_being_restored(capsys):
    async def install(host, version):
        await (hosts.install(host, "bad") if host == HOSTS[-1] else trio.sleep(4))
        hosts[host] = version

    hosts = FakeHosts()
    with pytest.raises(ExceptionGroup):
        await deployment(install).run({"version": "v2"})
    assert list(hosts.values()) == ["v1", "v1", "half installed"]
    assert capsys.readouterr().err == "web3 was not restored\n"


class Operators(TrioStateMachine):
    @initialize()
    async def start(self):
        self.hosts, self.versions, self.states = FakeHosts(), [], []
        self.processor = await self.enter(open_processor(watchdog=5))
        self.client = make_app(self.processor, deployment(self.hosts.install)).test_client()

    @rule(version=st.sampled_from(["v2", "v3", "bad", "hangs"]))
    async def deploy(self, version):
        response = await self.client.post(f"/deploy/{version}")
        assert await response.json == {"job": len(self.versions)}
        self.versions.append(version)

    @rule(number=st.integers(0, 3), action=st.sampled_from(["pause", "resume", "cancel"]))
    async def steer(self, number, action):
        response = await self.client.post(f"/jobs/{number}/{action}")
        assert response.status_code == (200 if number < len(self.versions) else 404)

    @rule(seconds=st.sampled_from([0.5, 1.25, 20]))
    async def wait(self, seconds):
        await trio.sleep(seconds)

    @precondition(lambda self: self.processor.activity.startswith("idle, 0"))
    @invariant()
    async def between_jobs_every_host_has_the_last_version_that_finished(self):
        live = "v1"
        for number, version in enumerate(self.versions):
            status = await (await self.client.get(f"/jobs/{number}")).json
            live = version if status["state"] == State.FINISHED.name else live
        assert set(self.hosts.values()) == {live}


@pytest.mark.usefixtures("caplog")  # The deployments that fail are logged.
class TestOperators(Operators.TestCase):
    settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=15)
