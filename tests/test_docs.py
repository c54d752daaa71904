"""The manual's code runs, and what it says about names, links and states is so."""

import importlib
import os
import re
import signal
import sys

import pytest
import trio
from trio.testing import MockClock

from simulators import HOST, free_port, julabo_bath, modbus_server
from tests.helpers import ROOT, python
from trio_commands._processor.rules.state import TRANSITIONS
from trio_commands.devices import TCP, Delimited
from trio_commands.testing import FakeDevice

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", WITH_CODE[1:], ids=lambda page: page.name)
def test_the_code_prints_what_the_page_says(page, capsys, monkeypatch, request):
    if page.name == "tutorial.md":
        request.getfixturevalue("caplog")  # It says that a timeout is logged.
    if page.name not in ("embedding.md", "scpi.md"):  # Threads need real time.
        run = trio.run
        monkeypatch.setattr(
            trio, "run", lambda main: run(main, clock=MockClock(autojump_threshold=0))
        )
    names = {"__name__": "manual"}
    for code, output in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out.strip() == output.strip()


README = PAGES[0].read_text("utf-8")
*PROGRAMS, (PROTOCOLS, _) = BLOCK.findall(README)


@pytest.mark.parametrize("number", range(4))
def test_each_program_of_the_readme_runs_as_it_stands(number, tmp_path):
    code, output = PROGRAMS[number]
    (tmp_path / "example.py").write_text(code)
    result = python("example.py", cwd=tmp_path)
    assert (result.stdout, result.returncode) == (output, int(not output)), result.stderr
    if not output:  # Which of several small failures is told varies, but all end in this way.
        first, *_, last = re.search(r"```pytb\n(.*?)\n```", README, re.S)[1].splitlines()
        assert first in result.stderr and last.partition(" interrupted ")[2] in result.stderr


@pytest.mark.real_time
async def test_the_readme_reads_a_real_modbus_server(capsys):
    exec(PROTOCOLS, names := {})
    async with modbus_server() as port:
        await names["read_the_plc"](TCP(HOST, port))
    assert capsys.readouterr().out == "[0, 1]\n"


async def test_the_readme_measures_and_switches_off(capsys):
    exec(PROTOCOLS, names := {})
    smu = FakeDevice({b"*IDN?": b"ACME,SMU", b"MEAS:CURR?": b"1E-3"}.get, Delimited(b"\n"))
    await names["measure"](smu.connect)
    assert (capsys.readouterr().out, smu.received[-1]) == ("[0.001]\n", b"OUTP OFF")


def test_the_tutorials_test_passes_and_fails_without_the_chain():
    code = "\n".join(code for code, _ in BLOCK.findall((DOCS / "tutorial.md").read_text("utf-8")))
    code = re.sub(r"(?m)^trio\.run.*", "", code)
    code = code.replace("(scenario)", "(scenario, seed=0, runs=80)")
    exec(code, names := {})
    names["test_no_money_is_lost"]()
    exec(code.replace("safe_transfer.command(order)", 'transfer, bank, "rent", "food", 50'), names)
    with pytest.raises(AssertionError):
        names["test_no_money_is_lost"]()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")
@pytest.mark.real_time
async def test_the_service_stops_at_sigterm():
    exec(
        BLOCK.findall((DOCS / "trio-application.md").read_text("utf-8"))[-1][0],
        names := {"trio": trio},
    )
    async with trio.open_nursery() as service:
        service.start_soon(names["serve"])
        await trio.testing.wait_all_tasks_blocked()
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.long
def test_the_second_tutorial_heats_a_real_bath_and_then_tests_its_recording(
    capsys, caplog, monkeypatch, tmp_path
):
    async def with_the_simulator():
        async with julabo_bath(speed=60, port=(port := free_port())) as connect:
            await (await connect()).aclose()
            for step in ("first_request", "warm_up", "record"):
                await names[step](port)
            async with names["open_bath"](connect) as bath:
                assert await bath.request(b"IN_MODE_05") == b"0"

    names = {}
    for code, _ in BLOCK.findall((DOCS / "device-tutorial.md").read_text("utf-8")):
        exec(code, names)
    monkeypatch.chdir(tmp_path)
    trio.run(with_the_simulator)
    assert capsys.readouterr().out == "24.0\nwarm\n"
    clock = MockClock(autojump_threshold=0)
    trio.run(names["test_a_late_reply_answers_nothing_else"], clock, clock=clock)
    names["test_the_heater_ends_off"]()


def test_the_state_diagram_is_the_table():
    drawn = re.findall(r"(\w+) --> (\w+)", (DOCS / "processor.md").read_text("utf-8"))
    assert sorted(drawn) == sorted((a.name, b.name) for a in TRANSITIONS for b in TRANSITIONS[a])


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    result = python("-W", "default", "-m", "sphinx", "-q", DOCS, site)
    assert result.returncode == 0, result.stderr
    return (site / "reference.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "package", ["", ".chains", ".devices", ".modbus", ".scpi", ".testing", ".tracing"]
)
def test_the_reference_has_every_public_name(reference, package):
    module = importlib.import_module(f"trio_commands{package}")
    assert [n for n in module.__all__ if f'id="{module.__name__}.{n}"' not in reference] == []


def test_the_index_lists_every_page():
    listed = (DOCS / "index.md").read_text("utf-8").splitlines()
    assert [page.stem for page in DOCS.glob("*.md") if page.stem not in listed] == ["index"]


@pytest.fixture(scope="module")
def type_errors(tmp_path_factory):
    """What plain `mypy` says of each page's blocks, taken as one file with the page's lines."""
    folder = tmp_path_factory.mktemp("pages")
    for page in WITH_CODE:
        text, code = page.read_text("utf-8"), ""
        for block in BLOCK.finditer(text):
            code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
        (folder / file_for(page)).write_text(code, "utf-8")
    paths = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    options = ["--config-file=", "--follow-imports=silent"]
    result = python("-m", "mypy", *options, ".", cwd=folder, env=os.environ | {"MYPYPATH": paths})
    assert f"{len(WITH_CODE)} source files" in result.stdout, result.stdout + result.stderr
    return [line for line in result.stdout.splitlines() if ": error:" in line]


def file_for(page):
    return f"page_{page.stem.replace('-', '_')}.py"


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_passes_mypy(type_errors, page):
    assert [error for error in type_errors if error.startswith(file_for(page))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
