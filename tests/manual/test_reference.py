"""docs/reference.md has every public name, option and flag, with the default that the code has."""

import argparse
import ast
import importlib
import inspect
import re

import pytest

from stepwire._cli import _COMMANDS
from stepwire._options import DEFAULTS
from stepwire.rlinf._config import _DEFAULTS
from stepwire.rlinf._observations import PARTS
from tests.helpers.manual import prose, sections
from tests.helpers.support import ROOT

PAGE, SECTIONS = prose("reference.md"), dict(sections("reference.md"))
SOURCE = ROOT / "src/stepwire"
REQUIRED = "required"
MODULES = {"stepwire": SOURCE / "__init__.py"} | {
    f"stepwire.{path.stem}": path / "__init__.py" if path.is_dir() else path
    for path in SOURCE.glob("[a-z]*")
    if path.suffix == ".py" or (path / "__init__.py").exists()
}
# Their libraries are in heavy suites' environments only, so they are read and not imported.
NOT_INSTALLED = {"stepwire.tianshou", "stepwire.pettingzoo"}
SERVER = "Server options", "Faults", "Security", "Limits", "For PlugRL clients"
# For a name's arguments, the section to look in after its own.
SHARED = {"Client": "Clients in Python", "run_client": "Clients in Python"} | dict.fromkeys(
    ["Local", "Ray", "OpenSandbox"], "Launchers"
)
MADE_BY_STEPWIRE = {"Batch", "Comparison", "Episode", "Request", "Result", "Rows"}
# docs/running/command.md describes these, beside an example that uses them.
FOR_WRITING_A_LAUNCHER = {"Launcher", "Fleet", "LaunchSpec", "Share"}


def documented(*headings):
    """The defaults in those sections' tables, by name."""
    rows = r"(?m)^\| (`[^|]+`) \| (required|`[^`]+`)[^|]* \| [^|]+ \|$"
    return {
        name: default if default == REQUIRED else ast.literal_eval(default.strip("`"))
        for heading in headings
        for names, default in re.findall(rows, SECTIONS[heading])
        for name in re.findall(r"`([^`]+)`", names)
    }


def arguments(function):
    return {
        name: REQUIRED if each.default is each.empty else each.default
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def statements(module):
    return ast.parse(MODULES[module].read_text()).body


def public_names(module):
    assigned = [each for each in statements(module) if isinstance(each, ast.Assign)]
    return next(ast.literal_eval(a.value) for a in assigned if a.targets[0].id == "__all__")


def constructor_in_source(module, name):
    (kind,) = [each for each in statements(module) if getattr(each, "name", None) == name]
    given = next(each.args for each in kind.body if getattr(each, "name", None) == "__init__")
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    return {
        each.arg: ast.literal_eval(default) if default else REQUIRED
        for each, default in zip(given.args + given.kwonlyargs, defaults, strict=True)
        if each.arg != "self"
    }


def own_members(kind):
    """The public ones, other than those of a library's or a launcher's interface."""
    ours, inherited = set(), set()
    for base in kind.__mro__:
        is_ours = base.__module__.startswith("stepwire") and base.__name__ != "Launcher"
        (ours if is_ours else inherited).update(vars(base), inspect.get_annotations(base))
    return sorted(name for name in ours - inherited if not name.startswith("_"))


@pytest.mark.parametrize("module", sorted(MODULES))
def test_every_public_name_is_listed(module):
    (row,) = re.findall(rf"(?m)^\| `{module}` \|(.*)", PAGE)
    listed = row + (SECTIONS["Errors"] if module == "stepwire" else "")
    assert [name for name in public_names(module) if f"`{name}`" not in listed] == []


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (module, name)
        for module in sorted(MODULES)
        for name in public_names(module)
        if name not in {"__version__", "BridgeServer", *FOR_WRITING_A_LAUNCHER, *MADE_BY_STEPWIRE}
        and f"`{name}`" not in SECTIONS["Errors"]
    ],
)
def test_every_argument_has_its_default(module, name):
    if module in NOT_INSTALLED:
        true, title = constructor_in_source(module, name), f"`{module}.{name}`"
    else:
        true, title = arguments(getattr(importlib.import_module(module), name)), f"`{name}`"
    own = [heading for heading in SECTIONS if title in heading]
    found = documented(SHARED.get(name, "Adapters"), *own)
    assert {key: found.get(key, "not listed") for key in true} == true


@pytest.mark.parametrize("module", sorted(MODULES.keys() - NOT_INSTALLED))
def test_every_member_is_named_and_every_method_has_its_defaults(module):
    for name in set(public_names(module)) - FOR_WRITING_A_LAUNCHER:
        kind = getattr(importlib.import_module(module), name)
        for member in own_members(kind) if inspect.isclass(kind) else ():
            shown = re.findall(rf"`{member}(?:\(([^`]*)\))?`", PAGE)
            method = getattr(kind, member, None)
            given = arguments(method) if inspect.isfunction(method) else {}
            defaults = [f"{k}={v!r}".replace("'", '"') for k, v in given.items() if v != REQUIRED]
            assert any({*defaults} <= {*each.split(", ")} for each in shown), f"{name}.{member}"


def test_the_server_s_options_are_those_of_the_code():
    assert documented(*SERVER) == {**DEFAULTS, "num_envs": REQUIRED}


def test_rlinf_s_keys_are_those_of_the_code():
    unset = dict.fromkeys([*PARTS.values(), "action_horizon"])
    assert documented("RLinf's config") == _DEFAULTS | unset


@pytest.mark.parametrize("command", _COMMANDS)
def test_a_command_s_flags_are_those_of_the_code(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"stepwire._cli.{command}").add_arguments(parser)
    assert documented(f"`stepwire {command}`") == {
        name: REQUIRED if action.required else action.default
        for action in parser._actions
        for name in action.option_strings or [action.metavar]
    }


def test_every_environment_variable_and_extra_is_listed():
    code = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    variables = set(re.findall(r'"((?:STEPWIRE|PLUGRL_BRIDGES)_\w+)"', code))
    assert variables == set(re.findall(r"`([A-Z]+_\w+)`", SECTIONS["Environment variables"]))
    table = (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1].split("\n[")[0]
    extras = re.findall(r"(?m)^([\w-]+) = ", table)
    assert "sb3" in extras
    assert [name for name in extras if f"`{name}`" not in SECTIONS["Extras"]] == []
