from contextlib import ExitStack

import pytest

from tests.endings.bench import PATIENT, open_bench
from tests.helpers import ROOT


@pytest.fixture
def bench(request):
    with open_bench(seed=request.node.name) as bench:
        yield bench


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """A function that runs cells in a new Jupyter kernel, and returns the kernel's manager."""

    def run(*cells):
        kernel.start_kernel(cwd=tmp_path)
        cleanup.callback(kernel.shutdown_kernel, now=True)
        client = kernel.blocking_client()
        client.start_channels()
        cleanup.callback(client.stop_channels)
        client.wait_for_ready(PATIENT)
        for cell in cells:
            assert client.execute_interactive(cell, timeout=PATIENT)["content"]["status"] == "ok"
        return kernel

    manager = pytest.importorskip("jupyter_client.manager")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = manager.KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    with ExitStack() as cleanup:
        yield run
