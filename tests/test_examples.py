import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.examples.helpers import EXAMPLES, output_of
from tests.helpers import python


def test_blocking_script():
    assert output_of("blocking_script.py").splitlines() == [
        "arrived at 10",
        "stopped the stage",
        "command 'move to 5000' passed its watchdog of 1 s",
        "arrived at 20",
        "position: 20",
    ]


def test_asyncio_program():
    assert output_of("asyncio_program.py") == "[b'12.0', b'0.5']\n"


CLICK_STOP = """
import qt_window
from PySide6.QtCore import QTimer

def on_start(window):
    def look():
        text = window.label.text()
        if text.startswith("cycle") and not clicked:
            clicked.append(print("updated"))
            window.button.click()
        elif text == "stopped":
            print(text)
            window.close()
            timer.stop()

    clicked, timer = [], QTimer(window, interval=10, timeout=look)
    timer.start()

qt_window.main(on_start)
"""


@pytest.mark.skipif(not find_spec("PySide6"), reason="needs the qt extra")
def test_qt_window():
    result = python(
        "-c", CLICK_STOP, cwd=EXAMPLES, env=os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    )
    assert (result.stdout.split(), result.returncode) == (["updated", "stopped"], 0), result.stderr


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_a_simulator_does_not_outlive_a_program_that_is_killed():
    program = """if True:
        import os, simulators, trio

        async def main():
            async with simulators.modbus_server():
                os.kill(os.getpid(), 9)

        trio.run(main)
    """
    # The simulator shares stderr, so this would wait for it.
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=EXAMPLES, stderr=subprocess.PIPE, timeout=60
    )
    assert (result.returncode, result.stderr) == (-9, b"")
