"""A chain as a Mermaid flowchart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from trio_commands._common.callables import name_of
from trio_commands.chains import (
    Choice,
    CommandExecutor,
    Loop,
    Parallel,
    ParallelForEach,
    Race,
    Step,
    TryCatch,
)
from trio_commands.chains._structure import (
    MAX_DEPTH,
    TOO_DEEP,
    Block,
    Compound,
    PlacedStep,
    Section,
    Wrapper,
)

# Arrows that have no head yet: the node that each leaves, and how it is drawn.
Loose = list[tuple[str, str]]


def to_mermaid(executor: CommandExecutor) -> str:
    """Draw a chain as a flowchart, with its loops, branches, rollbacks, catches and nested chains.

    Nothing is run::

        print(to_mermaid(CommandExecutor(fill, heat, drain, name="wash")))

    Args:
        executor: The chain. For a builder, pass what its `build()` returns.

    Returns:
        Mermaid's text, for a `mermaid` code block in Markdown.

    Raises:
        TypeError: `executor` is not a `CommandExecutor`.
        ValueError: The chain is nested too deeply, or contains itself.
    """
    if not isinstance(executor, CommandExecutor):
        raise TypeError(f"to_mermaid takes an executor, as from build(), not {executor!r}")
    chart = _Chart()
    start = chart.node("([{}])", executor.name, [])
    chart.node("([{}])", "done", chart.steps(executor._entries(), [(start, "-->")]))
    # Arrows come last, as Mermaid would move a node into any subgraph that mentions it.
    return "\n".join(["flowchart TD", *chart.nodes, *chart.arrows]) + "\n"


class _Chart:
    def __init__(self) -> None:
        self.nodes: list[str] = []
        self.arrows: list[str] = []
        self._ids = (f"n{number}" for number in itertools.count())
        self._depth = 0

    def node(self, shape: str, text: str, loose: Loose) -> str:
        node = next(self._ids)
        self.nodes.append(f"  {node}{shape.replace('{}', _quote(text))}")
        self._join(loose, node)
        return node

    def steps(self, steps: Iterable[Step | PlacedStep], loose: Loose) -> Loose:
        if self._depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self._depth += 1
        for step in steps:
            entry = step if isinstance(step, PlacedStep) else PlacedStep(step, None, 0)
            loose = self._step(entry.step, entry.name, loose)
        self._depth -= 1
        return loose

    def _step(self, step: Step, name: str, loose: Loose) -> Loose:
        manners = []
        while isinstance(step, Wrapper) and step._predicate is None:
            manners += [step._manner] if step._manner else []
            step = step._inner[0]
        text = f"{name}\n({', '.join(manners)})" if manners else name
        if not isinstance(step, Compound):
            return [(self.node("[{}]", text, loose), "-->")]
        if text == name_of(step) and not isinstance(step, CommandExecutor):
            return self._compound(step, loose)
        self.nodes.append(f"  subgraph {next(self._ids)} [{_quote(text)}]")
        loose = self._compound(step, loose)
        self.nodes.append("  end")
        return loose

    def _compound(self, step: Compound, loose: Loose) -> Loose:
        match step:
            case ParallelForEach():
                fork = self.node("[[{}]]", f"{step.__name__}\n({step._concurrency} at once)", loose)
                ends = self.steps(step._entries(), [(fork, _arrow("each"))])
                return [(self.node("[[{}]]", "all", ends), "-->")]
            case Loop():
                head = self.node("{{{}}}", step.__name__, loose)
                self._join(self.steps(step._entries(), [(head, _arrow("each"))]), head)
                return [(head, _arrow("done"))]
            case Choice():
                return self._choice(step, loose)
            case TryCatch():
                return self._try(step, loose)
            case Parallel() | Race():
                fork = self.node("[[{}]]", step.__name__, loose)
                ends = [
                    end for part in step._entries() for end in self.steps([part], [(fork, "-->")])
                ]
                join = "first" if isinstance(step, Race) else "all"
                return [(self.node("[[{}]]", join, ends or [(fork, "-->")]), "-->")]
            case Wrapper():
                test = self.node("{{}}", name_of(step._predicate), loose)
                yes = self.steps(step._inner[:1], [(test, _arrow("yes"))])
                return yes + self.steps(step._inner[1:], [(test, _arrow("no"))])
        assert isinstance(step, Block)
        return self.steps(step._entries(), loose)

    def _choice(self, choice: Choice, loose: Loose) -> Loose:
        ends: Loose = []
        for predicate, section in zip(choice._predicates, choice._sections, strict=True):
            if predicate is None:
                return ends + self._section(section, loose)
            test = self.node("{{}}", name_of(predicate), loose)
            ends += self._section(section, [(test, _arrow("yes"))])
            loose = [(test, _arrow("no"))]
        return ends + loose

    def _try(self, block: TryCatch, loose: Loose) -> Loose:
        head = self.node("([{}])", "try", loose)
        ends = self._section(block._sections[0], [(head, "-->")])
        failed = [head]  # Where the arrows to the catches begin.
        if block._rollback is not None:
            rollback = self.node("([{}])", "rollback", [(head, _arrow("not finished", "-.->"))])
            failed = [node for node, _ in self._section(block._rollback, [(rollback, "-->")])]
            if block._finally is not None:
                ends += [(node, "-.->") for node in failed]
        for catch in block._catches:
            caught = _arrow(catch.section.label, "-.->")
            ends += self._section(catch.section, [(node, caught) for node in failed])
        if block._finally is None:
            return ends
        return self._section(block._finally, [(self.node("([{}])", "finally", ends), "-->")])

    def _section(self, section: Section, loose: Loose) -> Loose:
        return self.steps(section.entries, loose)

    def _join(self, loose: Loose, node: str) -> None:
        self.arrows += (f"  {source} {arrow} {node}" for source, arrow in loose)


def _arrow(text: str, line: str = "-->") -> str:
    return f"{line}|{_quote(text)}|"


def _quote(text: str) -> str:
    """Labels are read as Markdown and HTML, so all punctuation is written as entities."""
    escaped = "".join(
        c if c.isalnum() or c == " " else "<br>" if c == "\n" else f"#{ord(c)};" for c in text
    )
    escaped = re.sub("(?<=direction) ", "#32;", escaped)  # A keyword even inside quotes.
    return f'"{escaped or " "}"'
