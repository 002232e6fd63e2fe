"""Has a module's one-time set-up run again in a client.

After `if not started: start(); started = True`, only the trainer has started anything. A client
gets the trainer's values all the same. But when it first comes to such an `if`, the block runs if
the client's own flag would let it, and what that does to the values is then taken back. So the
set-up adds only what it does outside them, and the handles which belong to a process.
"""

import ast
import copy
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_HOOK = "__stepwire_set_up__"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# A call of one of these shows nothing outside the process, so it may be made twice, or not at all.
_PURE = frozenset(
    [
        "abs",
        "all",
        "any",
        "bool",
        "dict",
        "float",
        "get",
        "getattr",
        "globals",
        "hasattr",
        "int",
        "isinstance",
        "len",
        "list",
        "max",
        "min",
        "range",
        "round",
        "set",
        "sorted",
        "str",
        "sum",
        "tuple",
        "type",
        "vars",
    ]
)


class Guard(NamedTuple):
    """An `if` whose block is skipped once its function has changed what it tests."""

    statement: ast.If
    runs: ast.expr  # true if the block is to run
    block: list[ast.stmt]
    flags: set[str]  # the names that it tests and its function changes
    stored: set[str]  # the names that the block changes, itself or in the functions that it calls
    takes_arguments: bool  # whether the block uses its function's, other than the test's and `self`


class GuardedFunction:
    """Owns a function's syntax, in which it finds the guards."""

    def __init__(self, function: FunctionType) -> None:
        self._function, code = function, function.__code__
        self._module = ast.parse(
            "".join(linecache.getlines(code.co_filename, function.__globals__))
        )
        self._definitions = [
            node
            for node in ast.walk(self._module)
            if isinstance(node, _FUNCTIONS)
            and min(each.lineno for each in [node, *node.decorator_list]) == code.co_firstlineno
        ]
        others = [node for node in ast.walk(self._module) if isinstance(node, _FUNCTIONS)]
        self.guards = [guard for node in self._definitions for guard in _guards_in(node, others)]

    def call_before(self, hooks: Sequence[tuple[Guard, Callable[..., None]]]) -> bool:
        """Call `hook(runs, block)` before each guard. False if its source is not its code's."""
        if self._compiled() != self._function.__code__:
            return False
        (definition,) = self._definitions
        known = self._function.__globals__.setdefault(_HOOK, [])
        for guard, hook in hooks:
            holder = next(b for b in _blocks(definition) if guard.statement in b)
            at = holder.index(guard.statement)
            holder[at:at] = _call_of_hook(len(known), guard, definition)
            known.append(hook)
        self._function.__code__ = self._compiled()
        return True

    def _compiled(self) -> Any:
        wanted = self._function.__code__
        codes = [compile(self._module, wanted.co_filename, "exec", dont_inherit=True)]
        for code in codes:
            if (code.co_name, code.co_firstlineno) == (wanted.co_name, wanted.co_firstlineno):
                return code
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        return None


def _blocks(node: Any) -> Iterator[list[ast.stmt]]:
    """The lists of statements in a function, without those of the functions inside it."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        yield (block := getattr(node, field, []))
        for each in block:
            if not isinstance(each, (*_FUNCTIONS, ast.ClassDef)):
                yield from _blocks(each)


def _guards_in(definition: Any, others: list[Any]) -> Iterator[Guard]:
    arguments = {each.arg for each in ast.walk(definition.args) if isinstance(each, ast.arg)}
    for holder in _blocks(definition):
        for at, statement in enumerate(holder):
            if not isinstance(statement, ast.If) or not _may_test_a_flag(statement.test):
                continue
            returns = isinstance(statement.body[-1], ast.Return)
            otherwise = statement.orelse + holder[at + 1 :] * returns
            negated = ast.copy_location(ast.UnaryOp(ast.Not(), statement.test), statement.test)
            for runs, block in ((statement.test, statement.body), (negated, otherwise)):
                reached, tested = _with_callees(block, others), _words(statement.test)
                changed = set().union(*map(_words, _changed_by(definition.body + reached)))
                if tested & changed and _may_set_up(block):
                    stored = set(map(_last_word, _changed_by(reached)))
                    used = arguments.intersection(set().union(*map(_words, block)))
                    uses = bool(used - tested - {"self", "cls"})
                    yield Guard(statement, runs, block, tested & changed, stored, uses)


def _with_callees(block: list[ast.stmt], definitions: list[Any]) -> list[ast.stmt]:
    """And the statements of the module's functions that have the names which those call."""
    statements, left = list(block), list(definitions)
    for statement in statements:
        called = _calls(statement) - _PURE
        statements += [each for node in left if node.name in called for each in node.body]
        left = [node for node in left if node.name not in called]
    return statements


def _may_test_a_flag(test: ast.expr) -> bool:
    """Not if it could have effects, or if it weighs two values, as `score > best` does."""
    weighs = any(
        isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
        and all(map(_words, [node.left, *node.comparators]))
        for node in ast.walk(test)
        if isinstance(node, ast.Compare)
    )
    return not (weighs or _calls(test) - _PURE)


def _may_set_up(block: list[ast.stmt]) -> bool:
    """Whether it can reach beyond its module, and can run as a function of its own."""
    nodes = [node for statement in block for node in ast.walk(statement)]
    leaves = (ast.Raise, ast.Break, ast.Continue)
    if any(isinstance(n, (ast.Yield, ast.YieldFrom, ast.Await)) for n in nodes) or any(
        isinstance(statement, leaves) for statement in block
    ):
        return False
    stores = [n for n in nodes if isinstance(n, (ast.Attribute, ast.Subscript)) and _is_store(n)]
    imports = [n for n in nodes if isinstance(n, (ast.Import, ast.ImportFrom))]
    return bool(stores or imports or set().union(*map(_calls, block)) - _PURE)


def _is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _words(tree: ast.AST) -> set[str]:
    """The names, attributes and strings in it."""
    found = (getattr(n, "id", getattr(n, "attr", getattr(n, "value", 0))) for n in ast.walk(tree))
    return {word for word in found if isinstance(word, str)}


def _calls(tree: ast.AST) -> set[str]:
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(each, "id", getattr(each, "attr", "")) for each in called}


def _changed_by(block: list[ast.stmt]) -> list[ast.AST]:
    """What it assigns to, and the objects in the statements that are only a method's call."""
    nodes = [node for statement in block for node in ast.walk(statement)]
    targets = [node for node in nodes if _is_store(node)]
    for call in (node.value for node in nodes if isinstance(node, ast.Expr)):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            targets.append(call.func.value)
        elif isinstance(call, ast.Call) and getattr(call.func, "id", "") == "setattr":
            targets += call.args[:2]
    return targets


def _last_word(target: Any) -> str:
    """`b` for `a.b`, `a["b"]` and `a.b[key]`."""
    if isinstance(target, ast.Subscript):
        is_named = isinstance(getattr(target.slice, "value", None), str)
        return _last_word(target.slice if is_named else target.value)
    return str(getattr(target, "id", getattr(target, "attr", getattr(target, "value", ""))))


def _call_of_hook(number: int, guard: Guard, definition: Any) -> list[ast.stmt]:
    """The block becomes a function, so that its `return` stays inside."""
    nodes = [node for block in _blocks(definition) for node in block]
    declared = [node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal))]
    # The variables that it assigns and that have a value already are its function's.
    earlier = {each.arg for each in ast.walk(definition.args) if isinstance(each, ast.arg)}
    earlier |= _variables(node for node in nodes if node.lineno < guard.block[0].lineno)
    shared = (earlier & _variables(guard.block)).difference(*(node.names for node in declared))
    scopes = [*map(ast.unparse, declared), *(f"nonlocal {name}" for name in sorted(shared))]
    text = f"def __block__(): {'; '.join([*scopes, 'pass'])}\n"
    block, call = new = ast.parse(f"{text}{_HOOK}[{number}](lambda: 0, __block__)").body
    for node in (each for statement in new for each in ast.walk(statement)):
        ast.copy_location(node, guard.statement)
    own = [each for each in guard.block if not isinstance(each, (ast.Global, ast.Nonlocal))]
    block.body += copy.deepcopy(own)  # type: ignore[attr-defined]
    for node in ast.walk(block):  # without arguments, `super()` would look for the block's own
        if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
            first = [*definition.args.posonlyargs, *definition.args.args][0].arg
            names = (ast.Name(name, ast.Load()) for name in ("__class__", first))
            node.args = [ast.copy_location(name, node) for name in names]
    call.value.args[0].body = copy.deepcopy(guard.runs)  # type: ignore[attr-defined]
    return new


def _variables(statements: Iterable[ast.stmt]) -> set[str]:
    """Those that plain assignments and loops bind."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    binding = (node for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign, ast.For)))
    targets = (each for node in binding for each in getattr(node, "targets", None) or [node.target])  # type: ignore[union-attr]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return {node.id for node in names if _is_store(node)}
