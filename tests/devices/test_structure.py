"""The shape that keeps devices easy to follow."""

import ast
import re

from tests.helpers import ROOT


def reached_from(module, seen):
    """Every module that this one imports, directly or not."""
    path = ROOT / f"{module.replace('.', '/')}.py"
    if module not in seen:
        seen.add(module)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.exists() else ():
            if isinstance(node, ast.ImportFrom):
                reached_from(node.module, seen)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    reached_from(alias.name, seen)
    return seen


def test_the_core_imports_no_trio_and_no_clock():
    reached = reached_from("trio_commands.devices._protocol.core", set())
    assert "trio_commands.devices._protocol.ledger" in reached and "trio_commands" not in reached
    assert not {name.partition(".")[0] for name in reached} & {"trio", "time", "socket", "os"}


def test_only_the_core_changes_its_parts():
    questions = {"entries", "first_of", "is_clear_for", "waits_for_own_exchange"}
    call = re.compile(r"(?:ledger|link|outbox|reader)\.(\w+)\(")
    paths = (ROOT / "trio_commands/devices").rglob("*.py")
    outside = [path.read_text("utf-8") for path in paths if path.parent.name != "_protocol"]
    assert {name for text in outside for name in call.findall(text)} == questions
