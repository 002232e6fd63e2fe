"""Reads the source of the training script, or of a notebook's cells, which no client runs."""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterator
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
Target = ast.Attribute | ast.Subscript


class Script:
    """Owns its syntax, and the sources that have no file."""

    def __init__(self) -> None:
        script = sys.modules["__main__"]
        # IPython, for one, puts its cells there without a time.
        cached: dict[str, Any] = linecache.cache.copy()
        self.cells = {name: each for name, each in cached.items() if each[1:2] == (None,)}
        file = getattr(script, "__file__", None)
        sources = [linecache.getlines(file, vars(script))] if file else []
        sources += [each[2] for each in self.cells.values() if not file]
        self.text = "\n".join([*map("".join, sources), *sys.orig_argv])
        self._trees = [tree for lines in sources for tree in parsed("".join(lines))]

    def targets(self) -> list[Target]:
        """Such as `config.SCALE`, wherever it is assigned."""
        return targets_in(node for tree in self._trees for node in ast.walk(tree))

    def top_level_attributes(self) -> set[str]:
        """Those that it assigns outside its functions, its classes and any `__main__` guard."""
        nodes = list(self._trees)
        for node in nodes:
            nodes += filter(_always_runs, ast.iter_child_nodes(node))
        return {getattr(target, "attr", "") for target in targets_in(nodes)}

    def literals(self) -> dict[str, dict[str, Any]]:
        """What its globals, under "", and each class's attributes are first set to, if literals."""
        scopes = [("", tree.body) for tree in self._trees]
        scopes += [(n.name, n.body) for _, body in scopes for n in body if type(n) is ast.ClassDef]
        found: dict[str, dict[str, Any]] = {}
        for scope, body in scopes:
            for statement in body:
                with contextlib.suppress(AttributeError, ValueError, TypeError):
                    found.setdefault(scope, {}).update(_literals_of(statement))
        return found


def parsed(source: str) -> list[Any]:
    """Empty if it is no Python, as while an edit is in progress."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [ast.parse(source)]
    return []


def targets_in(nodes: Any) -> list[Target]:
    return [n for n in nodes if isinstance(n, Target) and isinstance(n.ctx, ast.Store)]


def _always_runs(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return "__name__" not in ast.unparse(node.test)
    return not isinstance(node, _DEFINITIONS)


def _literals_of(statement: Any) -> Iterator[tuple[str, Any]]:
    value = ast.literal_eval(statement.value)
    for target in getattr(statement, "targets", None) or [statement.target]:
        if isinstance(target, ast.Tuple):
            yield from zip((each.id for each in target.elts), value, strict=True)  # type: ignore[attr-defined]
        else:
            yield target.id, value
