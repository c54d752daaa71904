"""Build with `sphinx-build -W docs build/docs`. It needs no network."""

import inspect
import re
import sys
import tomllib
from pathlib import Path

from sphinx.domains.python import PyMethod
from sphinx.util.inspect import signature, stringify_signature
from sphinx.util.nodes import make_refnode

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

project = "trio_commands"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False

myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]

default_role = "py:obj"  # Backticks give code, with a link if it names something of ours.
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 100
python_use_unqualified_type_names = True
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    # Show what comes from our private base classes, but not from these.
    "inherited-members": "object,BaseException,dict,tuple,Enum,Mapping,MutableMapping,Executor,"
    "RuleBasedStateMachine,Command,CallbackCommand,Loop",
}


class Method(PyMethod):
    """Autodoc writes `P.args` and `P.kwargs` in a form that Sphinx cannot parse."""

    def handle_signature(self, text, node):
        text = re.sub(r"(\w+): ~typing\.~P", r"\1: P.\1", text).replace("[[~P],", "[P,")
        return super().handle_signature(text, node)


def show_the_users_constructor(app, what, name, thing, options, parameters, returns):
    """Show none if only the library makes the class, and never that of our own `__new__`."""
    if what != "class":
        return None
    if re.search(r"Get\s+one\s+from", thing.__doc__ or ""):
        return "", None
    if not inspect.isfunction(thing.__new__):
        return None
    if not inspect.isfunction(thing.__init__):
        return "", None
    init = signature(thing.__init__, bound_method=True)
    return stringify_signature(init, show_return_annotation=False, unqualified_typehints=True), None


def name_the_public_base(app, what, name, thing, options, lines):
    if what in ("class", "exception"):
        for package in (name.rpartition(".")[0], project):
            for base in thing.__bases__:
                if base.__name__ in sys.modules[package].__all__:
                    lines[:0] = [f"A subclass of `~{package}.{base.__name__}`.", ""]
                    return


def swap_in_properties(old, new):
    """Napoleon takes what precedes a property's first colon for its type, so hide the colon."""

    def swap(app, what, name, thing, options, lines):
        if what == "property" and lines:
            lines[0] = lines[0].replace(old, new)

    return swap


def unlink_the_repository(app, page, source):
    """Links to folders and pages outside docs/ work in a clone, and have no target in the site."""

    def replace(link):
        is_download = (target := ROOT / link[2]).is_file() and target.suffix != ".md"
        return link[0] if is_download else link[1]

    source[0] = re.sub(r"\[([^\]]+)\]\(\.\./([^)#]*)[^)]*\)", replace, source[0])


def link_across_packages(app, env, node, text):
    """Sphinx looks for a name only in the docstring's own package, so try our other packages."""
    name = node["reftarget"]
    # Other lower-case names, such as `retry`, may be a parameter that matches by chance.
    if node.get("reftype") != "obj" or not re.match(r"[A-Z]|open_", name):
        return None
    for package in env.domains["py"].modules:
        if found := env.domains["py"].objects.get(f"{package}.{name}"):
            return make_refnode(app.builder, node["refdoc"], found.docname, found.node_id, text)
    return None


def setup(app):
    app.add_directive_to_domain("py", "method", Method, override=True)
    app.connect("autodoc-process-signature", show_the_users_constructor)
    app.connect("autodoc-process-docstring", swap_in_properties(": ", "<colon>"), priority=400)
    app.connect("autodoc-process-docstring", swap_in_properties("<colon>", ": "), priority=600)
    app.connect("autodoc-process-docstring", name_the_public_base, priority=600)
    app.connect("missing-reference", link_across_packages)
    app.connect("source-read", unlink_the_repository)
