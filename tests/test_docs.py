"""The manual's code runs, and what it says about names, links and states is so."""

import importlib
import re
from functools import partial

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from trio.testing import MockClock

from simulators import julabo_bath
from tests.helpers import ROOT
from trio_commands._processor.state import TRANSITIONS

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)


def names_from(page):
    names = {"__name__": "manual"}
    exec(BLOCK.search(page.read_text())[1], names)
    return names


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_prints_what_the_page_says(page, capsys, monkeypatch):
    if page.name != "embedding.md":  # Threads need real time.
        run = trio.run
        monkeypatch.setattr(
            trio, "run", lambda main: run(main, clock=MockClock(autojump_threshold=0))
        )
    names = {"__name__": "manual"}
    for code, output in BLOCK.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out.strip() == output.strip()


@pytest.mark.real_time
async def test_the_readmes_driver_reads_a_real_bath(capsys):
    async with julabo_bath() as connect:
        async with await connect() as stream:
            address = stream.socket.getpeername()
        await names_from(ROOT / "README.md")["main"](*address)
    assert capsys.readouterr().out == "24.0\n"


def test_the_shrunk_output_is_real():
    machine, shown = (
        names_from(DOCS / "testing.md")["NaiveDriver"],
        (DOCS / "testing.md").read_text(),
    )
    quick = settings(settings.get_profile("quick"), phases=[Phase.generate, Phase.shrink])
    with pytest.raises(AssertionError, match="wrong answer") as caught:
        run_state_machine_as_test(machine, settings=quick)
    steps = partial(re.findall, r"^state\.ask.*", flags=re.M)
    assert steps("\n".join(caught.value.__notes__)) == steps(shown)


def test_the_state_diagram_is_the_table():
    drawn = re.findall(r"(\w+) --> (\w+)", (DOCS / "processor.md").read_text())
    assert sorted(drawn) == sorted((a.name, b.name) for a in TRANSITIONS for b in TRANSITIONS[a])


@pytest.mark.parametrize("package", ["", ".chains", ".devices", ".testing", ".tracing"])
def test_the_reference_has_every_public_name(package):
    reference = (DOCS / "reference.md").read_text()
    section = reference.split(f"## [`trio_commands{package}`]")[1].split("\n## ")[0]
    names = importlib.import_module(f"trio_commands{package}").__all__
    assert [name for name in names if f"`{name}`" not in section] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()
