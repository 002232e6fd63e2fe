"""The troubleshooting page quotes messages that the code really has."""

import ast
import re

from tests.helpers.manual import prose
from tests.helpers.support import ROOT


def messages():
    """The source's strings other than docstrings, with `...` for each part that is filled in."""
    for path in (ROOT / "clients/c/src").glob("*.cpp"):
        yield from re.findall(r'"(.*?)"', path.read_text())
    for path in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                parts = node.values
                yield "".join(each.value if type(each) is ast.Constant else "..." for each in parts)
            elif isinstance(getattr(node, "value", None), str) and node not in docstrings:
                yield re.sub(r"%[sdgr]", "...", node.value)


def test_every_quoted_message_is_in_the_source():
    page, source = prose("troubleshooting.md"), "\0".join(messages())
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", page)
    assert len(quoted) == len(re.findall(r"(?m)^\| (?!Message )", page)) > 0
    assert [text for text in quoted if text not in source] == []
