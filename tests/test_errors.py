"""Every public error goes by its public name, whichever package exports it."""

import importlib
import pickle
import pkgutil

import pytest

import trio_commands
from trio_commands import CommandError

PACKAGES = [trio_commands] + [
    importlib.import_module(f"trio_commands.{module.name}")
    for module in pkgutil.iter_modules(trio_commands.__path__)
    if not module.name.startswith("_")
]
EXPORTED = {
    f"{package.__name__}.{name}": thing
    for package in PACKAGES
    for name in package.__all__
    if isinstance(thing := getattr(package, name), type) and issubclass(thing, BaseException)
}


class Jammed(CommandError, OSError):
    def __init__(self, axis, position):
        super().__init__(f"{axis} jammed at {position}", command=lambda: "cannot be pickled")
        self.axis = axis


def with_subclasses(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in with_subclasses(child))]


@pytest.mark.parametrize("path", EXPORTED)
def test_a_public_error_has_a_public_name(path):
    """If this fails, derive the error from `CommandError` in the package that exports it."""
    kind = EXPORTED[path]
    assert EXPORTED.get(f"{kind.__module__}.{kind.__qualname__}") is kind


def test_every_error_of_ours_can_be_found_by_pickle():
    """If this fails, export the error, or start its name with an underscore."""
    ours = [k for k in with_subclasses(CommandError) if k.__module__.startswith("trio_commands")]
    assert trio_commands.Halted in ours
    for kind in ours:
        copy = pickle.loads(pickle.dumps(kind.__new__(kind, "why")))
        assert (type(copy), copy.args) == (kind, ("why",))


def test_a_users_error_keeps_its_module_and_survives_pickling_with_any_constructor():
    copy = pickle.loads(pickle.dumps(Jammed("x", 3)))
    assert (Jammed.__module__, type(copy)) == (__name__, Jammed)
    assert (str(copy), copy.axis, copy.command) == ("x jammed at 3", "x", None)
