"""Run `script.py ...` or `-m module ...`, and end when the parent does, however that ends.

The parent holds our stdin open. SIGTERM runs none of its `finally` blocks, so it cannot kill us.
"""

import os
import runpy
import sys
import threading


def end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 2 if is_module else 1]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
