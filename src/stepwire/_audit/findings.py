"""The words of each finding. A probe has shown the fault, and clues only choose what is named."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from stepwire._audit.lab import watching
from stepwire._audit.lab.attributes import Attribute
from stepwire._audit.lab.running import Difference
from stepwire._audit.report import Finding, Place
from stepwire._audit.runs import Clues

_MOST_NAMES = 6
_OWN_GENERATOR = (
    "Call super().reset(seed=seed) in reset, and draw only on self.np_random. Seed any other "
    "generator from that."
)
_NO_CLOCK = "Count steps in place of seconds, and take no seed or value from a clock."
_SAVE_IT = (
    "If it is meant to last, give the env state_dict() and load_state_dict(state), which hand it "
    "over."
)
_AGAIN = "In a second process with the same seeds and actions"
_USED = "With the same seed and actions, but another past"
_Pairs = dict[str, tuple[Attribute, Attribute]]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _first(looks: Iterable[_Pairs]) -> _Pairs:
    """What differed first. Generators and sets lead, since the rest often follows from them."""
    pairs = next(filter(None, looks), {})
    return dict(sorted(pairs.items(), key=lambda p: not (p[1][0].is_generator or p[1][0].is_set)))


def _naming(lead: str, pairs: _Pairs) -> str:
    names = [
        f"{name} ({one.text}, not {other.text})" if one.text and other.text else name
        for name, (one, other) in pairs.items()
    ]
    return f"{lead}: {_listed(names)}." if names else ""


def _finding(
    kind: str,
    title: str,
    when: str,
    difference: Difference,
    causes: Iterable[str],
    fix: str,
    names: Iterable[str],
    severity: Literal["fault", "warning"] = "fault",
) -> Finding:
    first, newline, rest = str(difference).partition("\n")  # a traceback follows its first line
    seen = f"{when}, {first.rstrip('.')}.{newline}{rest}"
    where = *difference.place[:2], difference.field, difference.size
    return Finding(
        kind, severity, title, seen, " ".join(filter(None, causes)), fix, *where, tuple(names)
    )


def error(difference: Difference) -> Finding:
    fix = (
        "Correct that, and audit again. If some actions are illegal, have the env say which: with "
        "action_masks(), or 'action_mask' in its info or observation."
    )
    return _finding(
        "error", "The env cannot be run", "With random actions", difference, (), fix, ()
    )


def crash(words: str) -> Finding:
    fix = "Find what ends the process, and audit again."
    return Finding("error", "fault", "The env has ended its process", words, "", fix)


def unrepeatable(difference: Difference, clues: Clues, calls: dict[str, list[str]]) -> Finding:
    """Two runs differ although nothing that we control does."""
    pairs = _first(clues.looks)
    generators = [name for name, (one, _) in pairs.items() if one.is_generator]
    kind, title = "unrepeatable", "The env does not repeat itself"
    fix = (
        "Work out every result from the seed and the actions alone. Look for threads, a GPU, a "
        "simulator's own seed, and files or servers that keep something between runs."
    )
    has_entropy = watching.ENTROPY in calls
    if watching.CLOCK in calls and not (generators and has_entropy):
        kind, title = "clock", "The env does not repeat itself, and reads a clock"
        fix = f"{_NO_CLOCK} {_OWN_GENERATOR}" if generators or has_entropy else _NO_CLOCK
    elif generators or has_entropy:
        kind, title = "unseeded", "The env ignores its seed, or has an unseeded generator"
        fix = _OWN_GENERATOR
    causes = [f"No seed fixes the generator of {_listed(generators)}."] if generators else []
    for source, words in (
        (watching.CLOCK, "reads a clock"),
        (watching.ENTROPY, "takes a random seed from the system"),
        (watching.PROCESS, "reads an id that belongs to its process"),
        (watching.FILE, "uses files"),
    ):
        causes += [f"It {words}: {_listed(calls[source])}."] if source in calls else []
    causes.append(_naming("The first attributes to differ", pairs))
    return _finding(kind, title, _AGAIN, difference, causes, fix, pairs)


def clock(difference: Difference, clues: Clues, calls: list[str]) -> Finding:
    pairs = _first(clues.looks)
    causes = f"It calls {_listed(calls)}.", _naming("The first attributes to differ", pairs)
    when = "With clocks that ran ahead"
    return _finding(
        "clock", "The env depends on a clock", when, difference, causes, _NO_CLOCK, pairs
    )


def unseeded_generators(names: Sequence[str]) -> Finding:
    return Finding(
        "unseeded",
        "warning",
        "The env has a generator that no seed fixes",
        "No result depended on it in these episodes, but one in a rarer case may.",
        f"{_listed(names)} differed between two runs with the same seeds.",
        _OWN_GENERATOR,
        names=tuple(names),
    )


def info(difference: Difference, on_a_used_env: bool) -> Finding:
    title, when = "An info does not repeat itself", _AGAIN
    if on_a_used_env:
        title, when = "An info depends on earlier episodes", _USED
    fix = "That does no harm unless training or an evaluation reads it. A replay ignores infos."
    return _finding("info", title, when, difference, (), fix, (), "warning")


def _spelled(module: str) -> str:
    return f"{module} (np.random)" if module == "numpy.random" else module


def global_generator(
    draw: tuple[Place, str] | None, when: str, difference: Difference | None, clues: Clues
) -> Finding:
    """It has a `draw` in a reset or step, a `difference`, or both."""
    lines = ({draw[1]: ""} if draw else {}) | clues.draws
    causes = [
        f"It draws on or seeds the global generator of {_spelled(module)}"
        + (f", at {line}." if line else ".")
        for module, line in lines.items()
    ] or [
        "It draws on the global generator of random, np.random or torch as it is imported or made."
    ]
    causes.append("Each process has its own, which all its envs share, and in-process the trainer.")
    title, pairs = "The env uses a global generator", _first(clues.looks)
    if difference:
        causes.append(_naming("The first attributes to differ", pairs))
        names = [*lines, *pairs]
        return _finding("global generator", title, when, difference, causes, _OWN_GENERATOR, names)
    assert draw
    seen = (
        f"It first did at {draw[0]}. No result depended on that here, but it changes what a "
        "trainer in the same process draws."
    )
    return Finding(
        "global generator",
        "fault",
        title,
        seen,
        " ".join(causes),
        _OWN_GENERATOR,
        *draw[0][:2],
        names=tuple(lines),
    )


def written_draws(calls: Sequence[str]) -> Finding:
    return Finding(
        "global generator",
        "warning",
        "The env's code can use a global generator",
        "No reset or step did in these episodes, but one that reaches that code will.",
        f"It has the global generator's {_listed(calls)}.",
        _OWN_GENERATOR,
    )


def hash_order(difference: Difference, clues: Clues, calls: dict[str, list[str]]) -> Finding:
    pairs = _first(clues.looks)
    causes = ["The order of a set of text or objects differs between processes, as does hash()."]
    if used := calls.get(watching.HASH, []) + calls.get(watching.PROCESS, []):
        causes.append(f"It calls {_listed(used)}.")
    causes.append(_naming("The first attributes to differ", pairs))
    return _finding(
        "set order",
        "The env depends on the order of a set, or on hash()",
        "In a process with another PYTHONHASHSEED",
        difference,
        causes,
        "Go through sorted(the_set), or keep a list or dict. For hash(text), use zlib.crc32.",
        pairs,
    )


def import_time(difference: Difference, clues: Clues) -> Finding:
    pairs = _first(clues.looks)
    return _finding(
        "unrepeatable",
        "The env depends on a value that differs each time that its module is imported",
        "In a process that was not given this one's module values",
        difference,
        [_naming("The first attributes to differ", pairs)],
        "Work that value out from constants, and not from a clock or an unseeded generator.",
        pairs,
    )


def ignored_seed(trials: int, generators: Sequence[str]) -> Finding:
    """`generators` are those that were left in the same state whatever the seed."""
    cause = "Either nothing in it is random, or reset's seed does not reach its generator."
    if generators:
        cause = f"reset's seed does not reach {_listed(generators)}."
    return Finding(
        "ignored seed",
        "warning",
        "The env ignores its seed" + ("" if generators else ", or has only one start"),
        f"With other seeds and the same actions, every result was the same ({trials} were tried).",
        f"{cause} Envs that get the same actions will all live the same episodes.",
        _OWN_GENERATOR if generators else f"Nothing, if that is meant. Otherwise: {_OWN_GENERATOR}",
        names=tuple(generators),
    )


def hidden_state(difference: Difference, clues: Clues, is_saved: bool) -> Finding:
    pairs = _first(clues.looks)
    unseen = {n: a.text for n, a in clues.held.items() if a.digest is None and a.is_as_made}
    causes = [_naming("After a reset with the same seed, these differ", pairs)]
    if unseen:
        held = _listed([f"{name} ({kind})" for name, kind in unseen.items()])
        causes.append(f"It keeps these across resets, and they cannot be seen into: {held}.")
    fix = f"Set or make that anew in reset, from the seed alone. {_SAVE_IT}"
    finding = _finding(
        "hidden state",
        "The env keeps hidden state across a reset",
        _USED,
        difference,
        causes,
        fix,
        [*pairs, *unseen],
    )
    if not is_saved:
        return finding
    title = "The env keeps state across a reset, which stepwire saves"
    fix = "Nothing, for training. To evaluate it, give each episode a new env."
    return replace(finding, kind="saved state", severity="warning", title=title, fix=fix)


def lasting_state(names: Sequence[str]) -> Finding:
    return Finding(
        "hidden state",
        "warning",
        "The env keeps state across a reset",
        "No result depended on it in these episodes, but one in a longer run may.",
        f"This depends on earlier episodes: {_listed(names)}.",
        f"Set that anew in reset. {_SAVE_IT}",
        names=tuple(names),
    )


def shared_state(difference: Difference, clues: Clues) -> Finding:
    pairs = _first(clues.looks)
    return _finding(
        "shared state",
        "Envs in one process affect each other",
        "With a second env stepped in turn",
        difference,
        [_naming("The first attributes to differ", pairs)],
        "Keep all state in the env's own attributes, and none in its class, a module or a library. "
        "Until then, a run depends on how many envs each client has.",
        pairs,
    )


def render(difference: Difference | None, clues: Clues, draw: tuple[Place, str] | None) -> Finding:
    """It has a `difference`, a `draw` on a global generator, or both."""
    title = "render() changes the env, so a video made later would show another episode"
    fix = (
        "Have render() change nothing. If it needs random numbers, give it a generator of its own."
    )
    causes, names = [], []
    if draw:
        causes, names = (
            [f"render() draws on the global generator of {_spelled(draw[1])}."],
            [draw[1]],
        )
    if not difference:
        assert draw
        seen = f"It first did after {draw[0]}. That changes what others in its process draw."
        title = "render() uses a global generator"
        return Finding(
            "render", "fault", title, seen, causes[0], fix, *draw[0][:2], names=(*names,)
        )
    # Before the first frame, only the way that it was made differs.
    pairs = {k: v for k, v in _first(clues.looks[-2:]).items() if not k.endswith(".render_mode")}
    if generators := [name for name, (one, _) in pairs.items() if one.is_generator]:
        causes.append(f"render() draws on {_listed(generators)}.")
    causes.append(_naming("Before that step, these differ", pairs))
    when = "With render() between steps"
    return _finding("render", title, when, difference, causes, fix, [*names, *pairs])


def callers_state(difference: Difference, clues: Clues) -> Finding:
    pairs = _first(clues.looks)
    return _finding(
        "script state",
        "The env gives other results in this process than in a client",
        "In the process that called audit",
        difference,
        [
            "The script has set something that does not reach a client.",
            _naming("The first attributes to differ", pairs),
        ],
        "Set it in the env's factory, or start the clients with start_method='fork'.",
        pairs,
    )
