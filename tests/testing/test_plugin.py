"""The pytest plugin, from its source, whichever copy of it is installed."""

import os
import shutil
import tomllib

from tests.helpers import ROOT, python

pytest_plugins = ["pytester"]
FROM_SOURCE = "-p", "no:trio_commands", "-p", "trio_commands._pytest_plugin"


def run_as_installed(directory, test, prelude=""):
    """Run a test in a child pytest that has only our plugin, under the name that a wheel gives."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    [(source, target)] = project["tool"]["hatch"]["build"]["targets"]["wheel"][
        "force-include"
    ].items()
    shutil.copy(ROOT / source, directory / target)
    (directory / "test_it.py").write_text(test)
    plugin = project["project"]["entry-points"]["pytest11"]["trio_commands"]
    program = f"{prelude}\nimport pytest; pytest.main(['-p', {plugin!r}])"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return python("-c", program, cwd=directory, env=environment).stdout


def test_it_imports_nothing_of_trio_or_ours(tmp_path):
    test = "import sys\ndef test_it(): assert not {'trio', 'trio_commands'} & set(sys.modules)"
    assert "1 passed" in run_as_installed(tmp_path, test)


def test_without_the_extra_a_fixture_names_it(tmp_path):
    tests = "async def test_a(command_processor): pass\nasync def test_b(command_timeline): pass"
    output = run_as_installed(tmp_path, tests, "import sys; sys.modules['pytest_trio'] = None")
    assert output.count("\nE           this fixture needs the `testing` extra of trio-") == 2


def test_without_the_extra_the_kit_names_it():
    program = "import sys; sys.modules['hypothesis'] = None; import trio_commands.testing"
    assert python("-c", program).stderr.splitlines()[-1] == (
        "trio_commands.testing needs the `testing` extra of trio-commands"
    )


def test_the_timeline_has_every_processor_whoever_opens_it_and_until_it_closes(pytester):
    pytester.makepyfile(
        """
        import pytest, trio
        from trio_commands import open_queue

        @pytest.fixture
        async def rig():
            async with open_queue(name="rig") as processor:
                await processor.run(trio.sleep, 1, name="set up")
                yield processor
                await processor.run(trio.sleep, 1, name="tear down")

        @pytest.mark.trio
        @pytest.mark.parametrize("order_of_tasks", range(10))
        async def test_fails(rig, command_timeline, autojump_clock, order_of_tasks):
            async with open_queue(name="own") as processor:
                await processor.run(trio.sleep, 1, name="work")
            assert False
        """
    )
    result = pytester.runpytest(*FROM_SOURCE)
    result.assert_outcomes(failed=10)
    table = [
        "start  waited   took  result    lane  name",
        "0.000   0.000  1.000  finished  rig   set up",
        "1.000   0.000  1.000  finished  own   work",
        "2.000   0.000  1.000  finished  rig   tear down",
    ]
    assert result.stdout.str().count("\n".join(table)) == 10
