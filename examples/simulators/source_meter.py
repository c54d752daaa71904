"""A SCPI source-meter with a resistor on its output."""

from trio_commands.devices import Delimited
from trio_commands.testing import FakeDevice

OHMS = 1000
DEFAULTS = {"OUTP": "OFF", "SOUR:FUNC": "VOLT", "SOUR:VOLT": "0", "SOUR:VOLT:ILIM": "105e-6"}


class SourceMeter:
    """What it does not know gets no reply, and goes to the error queue."""

    def __init__(self) -> None:
        self.wire = FakeDevice(self._respond, Delimited(b"\n"))
        self.settings = dict(DEFAULTS)
        self._errors: list[str] = []

    def restart(self) -> None:
        self.wire.power_off()
        self.settings = dict(DEFAULTS)
        self.wire.power_on()

    def _respond(self, message: bytes) -> bytes | None:
        results = [self._execute(part.lstrip(":")) for part in message.decode().split(";")]
        return ";".join(filter(None, results)).encode() or None

    def _execute(self, command: str) -> str | None:
        settings, is_on = self.settings, self.settings["OUTP"] == "ON"
        match command.split():
            case ["*IDN?"]:
                return "Example,Source-meter,0,1.0"
            case ["*RST"]:
                settings.update(DEFAULTS)
            case ["*CLS"]:
                self._errors.clear()
            case ["SYST:ERR?"]:
                return self._errors.pop(0) if self._errors else '0,"No error"'
            case ["OUTP?"]:
                return f"{is_on:d}"
            case ["MEAS:CURR?"]:
                amps = min(float(settings["SOUR:VOLT"]) / OHMS, float(settings["SOUR:VOLT:ILIM"]))
                return f"{amps if is_on else 0:E}"
            case [name, value] if name in settings:
                settings[name] = value
            case _:
                self._errors.append('-113,"Undefined header"')
        return None
