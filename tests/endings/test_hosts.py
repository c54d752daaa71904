"""Programs whose main thread is somebody else's: web servers, and children of multiprocessing."""

import signal
import socket
import threading
from http.client import HTTPConnection
from signal import SIGTERM

import pytest
import trio

from tests.devices.wires import LINES, fake_device
from tests.endings.bench import PATIENT, long, posix_only
from trio_commands import ProcessorThread
from trio_commands.devices import TCP, open_device
from trio_commands.testing import FakeDevice

pytestmark = posix_only
SIGHUP = getattr(signal, "SIGHUP", None)

UVICORN = """
    import fastapi, uvicorn
    thread = ProcessorThread()

    @contextlib.asynccontextmanager
    async def lifespan(_):
        global device
        device = thread.enter(heater())
        yield

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.get("/")
    async def heat():
        await thread.acall(device.request, b"ON")

    uvicorn.run(app, fd=LISTENER, log_level="warning")
"""
FLASK = """
    import flask, logging, werkzeug.serving
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    app, thread = flask.Flask("lab"), ProcessorThread()

    @app.get("/")
    def heat():
        return thread.call(thread.enter(heater()).request, b"ON")

    werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True, fd=LISTENER).serve_forever()
"""


@long
@pytest.mark.parametrize("number", [SIGTERM, SIGHUP])
@pytest.mark.parametrize("server", ["uvicorn", "flask"])
def test_a_web_server_switches_off(bench, server, number):
    pytest.importorskip(server)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"LISTENER = {listener.fileno()}", UVICORN if server == "uvicorn" else FLASK
        child = bench.start(*program, pass_fds=[listener.fileno()])
        client = HTTPConnection(*listener.getsockname(), timeout=PATIENT)
        client.request("GET", "/")
        with client.getresponse() as response:
            assert response.status == 200
        client.close()
    child.send_signal(number)
    assert (bench.status(), bench.heard) == (-number, ["ON", "OFF"])
    if (server, number) != ("uvicorn", SIGHUP):  # It logs that its lifespan was cancelled.
        assert bench.errors == ""


WORKERS = {
    "thread": """
        def worker():
            thread = ProcessorThread()
            thread.call(thread.enter(heater()).request, b"ON")
            while IS_TERMINATED:
                time.sleep(0.01)
    """,
    "trio": """
        async def main():
            async with heater() as device:
                await device.request(b"ON")
                await trio.sleep(600 * IS_TERMINATED)
        def worker():
            trio.run(main)
    """,
    "thread that outlives it": """
        def worker():
            def heat():
                time.sleep(0.2)
                thread.call(device.request, b"ON")
                time.sleep(600 * IS_TERMINATED)
            device = (thread := ProcessorThread()).enter(heater())
            threading.Thread(target=heat).start()
    """,
}
PARENT = """
    if __name__ == "__main__":
        import multiprocessing
        (child := multiprocessing.get_context(METHOD).Process(target=worker)).start()
        if IS_TERMINATED:
            sys.stdin.read()
            child.terminate()
        child.join()
        print(child.exitcode)
"""


@pytest.mark.parametrize("is_terminated", [False, pytest.param(True, marks=long)])
@pytest.mark.parametrize(
    "worker", ["thread", *(pytest.param(w, marks=long) for w in [*WORKERS][1:])]
)
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=long)])
def test_a_child_of_multiprocessing_switches_off(bench, tmp_path, method, worker, is_terminated):
    settings = f"METHOD, IS_TERMINATED = {method!r}, {is_terminated}"
    bench.start(settings, WORKERS[worker], PARENT, file=tmp_path / "program.py")
    bench.hears("ON")
    assert (bench.status(), bench.heard, bench.errors) == (0, ["ON", "OFF"], "")
    assert int(bench.output) == -SIGTERM * is_terminated


# Where no handler can be set


def off_the_main_thread(opening):
    async def main():
        async with opening:
            pass

    (thread := threading.Thread(target=trio.run, args=[main])).start()
    thread.join()


def heater(bench, on_close=lambda device: device.request(b"OFF")):
    return open_device(TCP(*bench.server_address), LINES, watchdog=60, gap=0, on_close=on_close)


def test_a_real_device_with_on_close_warns_once(bench, caplog):
    off_the_main_thread(heater(bench))
    assert ["main thread" in message for message in caplog.messages] == [True]
    assert bench.heard == ["OFF"]


def test_a_fake_does_not_warn_and_nor_does_a_device_with_no_on_close(bench):
    off_the_main_thread(fake_device(FakeDevice(print, LINES), gap=0, on_close=lambda _: None))
    off_the_main_thread(heater(bench, on_close=None))


def test_nothing_warns_while_a_processor_thread_has_the_signals(bench):
    with ProcessorThread():
        off_the_main_thread(heater(bench))
