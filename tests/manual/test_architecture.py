"""docs/architecture.md names only what exists, and every folder says what belongs in it."""

import ast
import re

from tests.helpers.manual import prose
from tests.helpers.support import ROOT

SOURCE = ROOT / "src/stepwire"
PAGE = re.sub(r"\[`[^`]+`\]\(", "(", prose("architecture.md"))  # links have their own test
FOLDERS = sorted({path.parent for path in SOURCE.rglob("*.py")})


def missing_paths(text):
    """A table's file is in the folder that the line before the table names, if that names one."""
    missing, folder = [], SOURCE
    for line in filter(None, text.splitlines()):
        paths = re.findall(r"`([\w/]+(?:/|\.py))`", line)
        in_table = line.startswith("|")
        bases = ROOT, folder if in_table else SOURCE
        missing += [path for path in paths if not any((base / path).exists() for base in bases)]
        if not in_table:
            folder = SOURCE / paths[0] if paths and line.endswith(":") else SOURCE
    return missing


def test_every_path_exists():
    assert missing_paths(PAGE) == []


def test_a_path_that_is_gone_or_elsewhere_is_noticed():
    text = "`_wire/` has:\n\n| `frames.py`, `_state.py` |\nSee `frames.py` and `_log/`."
    assert missing_paths(text) == ["_state.py", "frames.py", "_log/"]


def test_every_class_exists():
    code = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    named = set(re.findall(r"`([A-Z][a-z]\w*)[.`]", PAGE))
    assert "Core" in named
    assert named - set(re.findall(r"(?m)^class (\w+)", code)) == set()


def test_every_folder_of_the_package_and_of_the_server_is_named():
    listed = [each for each in FOLDERS if each.parent in (SOURCE, SOURCE / "server")]
    assert [each for each in listed if f"`{each.relative_to(SOURCE).as_posix()}/" not in PAGE] == []


def test_every_folder_says_in_a_sentence_what_belongs_there():
    for folder in FOLDERS:
        said = ast.get_docstring(ast.parse((folder / "__init__.py").read_text())) or ""
        assert said.partition("\n")[0].endswith("."), folder
