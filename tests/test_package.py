"""The package as users get it: installed, typed, layered, and light to import."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python

PACKAGE = ROOT / "trio_commands"
MAY_IMPORT = {
    "_common": {"_common"},
    "_processor": {"_common", "_processor"},
    "_threads": {"_common", "_processor", "_threads"},
    "chains": {"_common", "_processor", "", "chains"},
    "devices": {"_common", "_processor", "", "devices"},
    "modbus": {"", "devices", "modbus"},
    "scpi": {"", "devices", "scpi"},
    "testing": {"_common", "", "devices", "testing"},
    "tracing": {"_common", "", "chains", "tracing"},
}
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["hypothesis", "pytest_trio", "opentelemetry"]))
sys.modules.update(dict.fromkeys(["serialx", "fastcrc"]))
"""
READ_A_REGISTER = """
import os, trio
from trio_commands.devices import Serial
from trio_commands.modbus import open_modbus

async def answer(wire):
    await wire.receive_some()
    await wire.send_all(bytes.fromhex("01 03 02 002a 399b"))

async def main(wire, port):
    async with open_modbus(Serial(os.ttyname(port), baudrate=9600), watchdog=60) as bus:
        async with trio.lowlevel.FdStream(os.dup(wire)) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(answer, stream)
            print(await bus.unit(1).read_holding_registers(7, 1))

trio.run(main, *os.openpty())
"""
RUN_A_COMMAND = """
import pathlib, trio, trio_commands, trio_commands.chains, trio_commands.devices
from trio_commands.tracing import Timeline

async def main():
    async with trio_commands.open_processor(watchdog=60) as processor:
        print(await processor.run(trio.to_thread.run_sync, abs, -42))

trio.run(main)
assert "<canvas" in Timeline().to_html()
print(pathlib.Path(trio_commands.__file__).with_name("py.typed").resolve(strict=True))
"""


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_only_downwards(layer):
    imported = {
        node.module
        for path in (PACKAGE / layer).rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trio_commands")
    }
    assert {f"{module}.".split(".")[1] for module in imported} <= MAY_IMPORT[layer]


@pytest.mark.parametrize("protocol", ["modbus", "scpi"])
def test_a_protocol_is_built_on_public_names_alone(protocol):
    source = "".join(path.read_text("utf-8") for path in (PACKAGE / protocol).glob("*.py"))
    assert "from trio_commands.devices import" in source
    assert re.findall(r"devices\._|(?:device|processor|command)\._\w+", source) == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""

    def imported_by(path):
        package = path.relative_to(ROOT).parent.parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                source = ".".join(filter(None, (*base, node.module)))
                for alias in node.names:
                    yield name if (name := f"{source}.{alias.name}") in files else source

    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {module: set(imported_by(path)) & set(files) for module, path in files.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A circle raises, by name.
    assert order.index("trio_commands._processor.rules.scheduler") < order.index("trio_commands")


def test_types_carry_through_for_users(tmp_path):
    result = python("-m", "mypy", f"--cache-dir={tmp_path}", "tests/typed_usage.py", cwd=ROOT)
    assert result.returncode == 0, result.stdout


needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
def test_it_installs_and_runs_outside_the_checkout_with_no_extras(source, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=project, capture_output=True)

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(PACKAGE, project / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation")
        [requirement] = project.glob("dist/*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-m",
            "test",
        )
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = python("-c", WITHOUT_EXTRAS + RUN_A_COMMAND, cwd=tmp_path, env=environment)
    assert result.stdout.split() == ["42", str(site / "trio_commands/py.typed")], result.stderr
    result = python("-c", WITHOUT_EXTRAS + READ_A_REGISTER, cwd=tmp_path, env=environment)
    assert "with its `modbus` extra" in result.stderr
    if hasattr(os, "openpty"):
        assert python("-c", READ_A_REGISTER, cwd=tmp_path, env=environment).stdout == "[42]\n"


def test_the_plugin_does_not_break_a_pytest_without_the_extras(tmp_path):
    (tmp_path / "test_other.py").write_text("def test_other(): pass")
    program = WITHOUT_EXTRAS + "import pytest; pytest.main(['-p', 'trio_commands._pytest_plugin'])"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in python("-c", program, cwd=tmp_path, env=environment).stdout
