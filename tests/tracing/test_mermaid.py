import re

import pytest

from trio_commands.chains import (
    Choice,
    CommandExecutor,
    ForEach,
    Parallel,
    ParallelForEach,
    Race,
    TryCatch,
    conditional,
    logged,
    retry,
    with_timeout,
)
from trio_commands.tracing import to_mermaid


def unquote(label):
    return re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label.replace("<br>", "\n"))


def arrows(*steps):
    text = to_mermaid(CommandExecutor(*steps, name="start"))
    names = {
        node: unquote(label) for node, label in re.findall(r'^  (n\d+)[(\[{]+"(.*)"', text, re.M)
    }
    return [
        f"{names[source]} >{label}> {names[target]}"
        for source, label, target in re.findall(r'(n\d+) -\.?->(?:\|"(.*)"\|)? (n\d+)', text)
    ]


def test_a_loop():
    assert arrows(ForEach("n", []).add(len)) == [
        "start >> for n", "for n >each> len", "len >> for n", "for n >done> done",
    ]  # fmt: skip


def test_choices():
    both = ["start >> any", "any >yes> len", "any >no> repr", "len >> done", "repr >> done"]
    assert arrows(Choice().when(any).add(len).otherwise().add(repr)) == both
    assert arrows(conditional(any, len, repr)) == both
    assert arrows(Choice().when(any))[1:] == ["any >yes> done", "any >no> done"]


def test_a_fan_out():
    fork = "for n\n(4 at once)"
    assert arrows(ParallelForEach("n", [], concurrency=4).add(len)) == [
        f"start >> {fork}", f"{fork} >each> len", "len >> all", "all >> done",
    ]  # fmt: skip


def test_a_rollback_comes_between_the_try_section_and_what_follows_a_failure():
    block = TryCatch().add(len).do_rollback().add(abs).do_catch(OSError).add(repr)
    assert arrows(block.do_finally().add(id)) == [
        "start >> try", "try >> len", "try >not finished> rollback", "rollback >> abs",
        "abs >catch OSError> repr", "len >> finally", "abs >> finally", "repr >> finally",
        "finally >> id", "id >> done",
    ]  # fmt: skip


def test_a_try_block():
    assert arrows(TryCatch().add(len).do_catch(OSError).add(repr).do_finally().add(id)) == [
        "start >> try", "try >> len", "try >catch OSError> repr",
        "len >> finally", "repr >> finally", "finally >> id", "id >> done",
    ]  # fmt: skip
    assert arrows(TryCatch().add(len))[-1] == "len >> done"


def test_branches_wrappers_and_nested_executors():
    assert arrows(Race(len, repr))[1:5] == [
        "race >> len",
        "race >> repr",
        "len >> first",
        "repr >> first",
    ]
    assert arrows(Parallel())[1] == "parallel >> all"
    wrapped = retry(with_timeout(2, len), on=OSError)
    assert arrows(wrapped)[0] == "start >> len\n(up to 3 attempts, timeout 2 s)"
    nested = to_mermaid(CommandExecutor(CommandExecutor(len, name="inner")))
    assert '  subgraph n1 ["inner"]\n  n2["len"]\n  end\n' in nested


def test_names_stay_text():
    name = '"it\'s" [a] {} </script> `*x*` #1; %%\n温度'
    assert arrows(logged(name, len))[0] == f"start >> {name}"
    assert not set('<[`*%"') & set(
        to_mermaid(CommandExecutor(name=name)).split('"')[1].replace("<br>", "")
    )


def test_mermaids_own_keyword_stays_text():
    assert "direction LR" not in to_mermaid(CommandExecutor(name="set direction LR"))


def test_bad_input():
    with pytest.raises(TypeError, match="build"):
        to_mermaid(TryCatch())
    top = inner = CommandExecutor()
    for _ in range(2000):
        inner.add(inner := CommandExecutor())
    with pytest.raises(ValueError, match="more than 50 deep"):
        to_mermaid(top)
