"""I-V curves at several temperatures, from a source-meter and the bath of `bath.py`. Try Ctrl-C.

    python examples/scpi.py [sweep.csv]

Both are switched off however the sweep ends, and each row is in the file as soon as it is measured.
If the source-meter restarts, the sweep ends with `Halted`, and does not go on to log 0 A.

The commands are meant for a Keithley 2450 at `TCP(host, 5025)`, and have not been run on one.
"""

import csv
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import trio
from rich.progress import Progress

from bath import Bath, open_bath
from trio_commands import CommandError, open_all
from trio_commands.devices import Connect
from trio_commands.scpi import Instrument, open_instrument

MOST_AMPS = 0.01
LONGEST_WARM_UP = 3600


async def output_off(meter: Instrument) -> None:
    """After a `CommandError`, `on_close` is run again."""
    await meter.write("OUTP OFF")
    if await meter.query_values("OUTP?") != [0]:
        raise CommandError("the source-meter's output is still on")


async def set_up(meter: Instrument) -> None:
    await meter.write("*RST;*CLS")
    await meter.write(f"SOUR:FUNC VOLT;:SOUR:VOLT:ILIM {MOST_AMPS}")
    if errors := await meter.errors():
        raise RuntimeError(f"the source-meter refused its settings: {errors}")


async def bring_to(bath: Bath, celsius: float) -> None:
    await bath.set_target(celsius)
    await bath.turn_on()
    with trio.fail_after(LONGEST_WARM_UP):
        while abs(await bath.temperature() - celsius) > 0.1:
            await trio.sleep(0.5)


async def current_at(meter: Instrument, volts: float) -> float:
    await meter.write(f"SOUR:VOLT {volts};:OUTP ON")
    [amps] = await meter.query_values("MEAS:CURR?")
    return amps


async def sweep(
    to_meter: Connect,
    to_bath: Connect,
    path: Path,
    temperatures: Sequence[float],
    voltages: Sequence[float],
) -> None:
    # Mode "x" refuses to overwrite last night's results, and `buffering=1` writes each row at once.
    with path.open("x", newline="", buffering=1) as file, Progress() as progress:
        rows, bar = csv.writer(file), progress.add_task("", total=len(temperatures) * len(voltages))
        rows.writerow(["time", "celsius", "volts", "amps"])
        async with open_all(
            open_instrument(to_meter, name="source-meter", on_close=output_off),
            open_bath(to_bath, name="bath", watchdog=5),
        ) as (meter, bath):
            await set_up(meter)
            for target in temperatures:
                progress.update(bar, description=f"{target:g} C")
                await bring_to(bath, target)
                for volts in voltages:
                    celsius, amps = await bath.temperature(), await current_at(meter, volts)
                    now = datetime.now().astimezone().isoformat(timespec="milliseconds")
                    rows.writerow([now, celsius, volts, amps])
                    progress.advance(bar)
                await output_off(meter)  # Or the sample would heat itself during the next wait.


async def main(path: Path) -> None:
    from simulators import julabo_bath
    from simulators.source_meter import SourceMeter

    async with julabo_bath(speed=60) as to_bath:
        await sweep(SourceMeter().wire.connect, to_bath, path, [25, 27], [0.5, 1, 1.5])
    print(f"the results are in {path}")


if __name__ == "__main__":
    default = f"sweep-{datetime.now():%Y%m%d-%H%M%S}.csv"
    trio.run(main, Path(sys.argv[1] if sys.argv[1:] else default))
