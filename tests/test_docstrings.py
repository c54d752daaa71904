"""The docstrings are the reference, so everything public has one that names its parameters."""

import importlib
import inspect
import re
import typing

import pytest
from opentelemetry.trace import TracerProvider

PACKAGES = [
    importlib.import_module(f"trio_commands{name}")
    for name in ("", ".chains", ".devices", ".modbus", ".scpi", ".testing", ".tracing")
]
EXPORTED = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in PACKAGES
    for name in package.__all__
}
ONLY_FOR_TYPE_CHECKERS = {"TracerProvider": TracerProvider}
MADE_BY_THE_LIBRARY = re.compile(r"Get\s+one\s+from")  # Its constructor is not for users.


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("trio_commands")


def public_things():
    """Each class and function, and each method and property that a class has from our code."""
    for path, thing in EXPORTED.items():
        if inspect.isfunction(thing):
            yield path, thing
        elif inspect.isclass(thing):
            yield path, thing
            for name in dir(thing):
                member = inspect.getattr_static(thing, name, None)
                member = getattr(member, "fget", getattr(member, "__func__", member))
                if inspect.isfunction(member) and is_ours(member) and not name.startswith("_"):
                    yield f"{path}.{name}", member


THINGS = dict(public_things())


def docstring(path):
    """An override may inherit one, as in `help`. A class may not."""
    thing = THINGS[path]
    if not inspect.isclass(thing):
        return inspect.getdoc(thing) or ""
    own = vars(thing).get("__doc__") or ""
    return "" if own.startswith(f"{thing.__name__}(") else own  # Made up by `dataclass`.


def function_of(path):
    """What a user's call runs, if that is our code."""
    thing = THINGS[path]
    if not inspect.isclass(thing):
        return thing
    is_for_users = not MADE_BY_THE_LIBRARY.search(docstring(path))
    # A constructor that it inherits from an exported class is explained there.
    is_inherited = any(
        thing.__init__ is base.__init__ for base in thing.__mro__[1:] if base in THINGS.values()
    )
    is_own = is_ours(thing.__init__) and not is_inherited
    return thing.__init__ if is_for_users and is_own else None


@pytest.mark.parametrize("path", THINGS)
def test_it_has_a_docstring_that_names_each_parameter(path):
    text, function = docstring(path), function_of(path)
    assert text
    names = inspect.signature(function).parameters.keys() - {"self", "cls"} if function else ()
    # As an entry under Args or Attributes, or in backticks. A mere word in a sentence is chance.
    named = {*re.findall(r"^\s+\**(\w+):", text, re.M), *re.findall(r"`\**(\w+)[`(=]", text)}
    assert sorted(set(names) - named) == []


def classes_in(annotation):
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(part)
    if inspect.isclass(origin := typing.get_origin(annotation) or annotation):
        yield origin


def test_every_class_in_a_public_signature_is_exported():
    hidden = {
        f"{path}: {kind.__name__}"
        for path in THINGS
        if (function := function_of(path))
        for annotation in typing.get_type_hints(function, localns=ONLY_FOR_TYPE_CHECKERS).values()
        for kind in classes_in(annotation)
        if is_ours(kind) and not any(kind is thing for thing in EXPORTED.values())
    }
    assert sorted(hidden) == []


def test_help_describes_each_of_the_device_options():
    path = "trio_commands.devices.DeviceOptions"
    described = re.findall(r"^\s+(\w+): \w", docstring(path), re.M)
    assert sorted(described) == sorted(THINGS[path].__annotations__)
