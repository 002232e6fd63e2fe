"""Reads the training script's top level: the part that every child of `multiprocessing` has run."""

import ast
import inspect
import sys


def top_level_syntax() -> list[ast.AST]:
    """Every node that is outside the script's functions, classes and `__main__` guard."""
    script = sys.modules["__main__"]
    if not getattr(script, "__file__", None):  # a notebook, or `python -c`
        return []
    try:
        nodes: list[ast.AST] = [ast.parse(inspect.getsource(script))]
    except (OSError, TypeError, SyntaxError):  # it has no source, or an edit is in progress
        return []
    for node in nodes:
        nodes += filter(_always_runs, ast.iter_child_nodes(node))
    return nodes


def _always_runs(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return "__name__" not in ast.unparse(node.test)
    return not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda))


def assigned_in(syntax: list[ast.AST]) -> list[ast.Attribute | ast.Subscript]:
    """The targets, such as `config.SCALE`, of the assignments that change another object."""
    return [
        node
        for node in syntax
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
    ]
