import importlib
import platform
import sys

USUAL = ["processor", "chains", "devices", "threads", "machines"]

print(f"Python {platform.python_version()} on {platform.machine()}. Above 1x, we are faster.")
for name in sys.argv[1:] or USUAL:
    importlib.import_module(f"tests.benchmarks.{name}").main()
