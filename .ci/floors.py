"""Print the lowest versions that users may have, as constraints for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
names = ("testing", "serial", "modbus", "visa", "will", "otel")
extras = [project["optional-dependencies"][name] for name in names]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        print(requirement.replace(">=", "=="))
print("anyio<4.11")  # Later ones need a newer Trio than we do.
