"""Takes a client through the rules, in an order that starts its command as seldom as can be."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from stepwire._check import features, life, steps
from stepwire._check.exam import Exam
from stepwire._check.verdicts import (
    NATIVE_FIXES,
    PLUGRL_FIXES,
    Fault,
    NotChecked,
    NotSupported,
    Verdict,
)
from stepwire._errors import ProtocolError

# It raises, or passes and may return a note.
Rule: TypeAlias = Callable[[Exam], str | None]

_FEATURES: dict[str, Rule] = {
    "reset_mask": features.reset_mask,
    "disabled": features.disabled,
    "next_step": features.next_step,
    "no_autoreset": features.no_autoreset,
    "mask": features.mask,
    "chunk": features.chunk,
    "call": features.call,
    "any_dtype": features.any_dtype,
    "lz4": features.lz4,
    "digest": features.digest,
    "replay": features.replay,
    "resume": features.resume,
}


def examine(exam: Exam) -> Iterator[Verdict]:
    yield _try(exam, "join", life.join)
    if not exam.passed("join"):
        return
    yield from _first_run(exam)
    # After `stop` the command starts anew, so `seeding` compares two processes.
    rules: dict[str, Rule] = {"resync": life.resync, "stop": life.stop, "retry": life.retry}
    rules["seeding"] = steps.seeding
    if exam.native:
        rules |= {
            name: rule if name in exam.features else _unlisted for name, rule in _FEATURES.items()
        }
        if "resume" not in exam.features:
            rules["lost link"] = life.lost_link
        rules["refusal"] = life.refusal
    else:
        rules["chunk"] = features.summed_chunk
    rules["token"] = life.token
    for name, rule in rules.items():
        yield _try(exam, name, rule)


def _first_run(exam: Exam) -> Iterator[Verdict]:
    """One run tries several rules, and ends at the first that is broken."""
    rules: dict[str, Rule] = dict.fromkeys(("messages", "shapes", "dtypes"), _survived)
    if exam.native:
        rules["bounds"] = _survived
    rules["terminal observations"] = steps.terminal_observations
    if not exam.native:
        rules["reuse-feedback-obs"] = steps.reuse
    failure = None
    try:
        steps.first_run(exam)
    except (Fault, ProtocolError) as fault:
        name = fault.rule if isinstance(fault, Fault) and fault.rule in rules else "messages"
        failure = _fail(exam, name, fault)
    for name, rule in rules.items():
        yield failure if failure and failure.rule == name else _try(exam, name, rule)


def _survived(exam: Exam) -> None:
    exam.reference()


def _unlisted(exam: Exam) -> None:
    raise NotSupported


def _try(exam: Exam, name: str, rule: Rule) -> Verdict:
    try:
        verdict = Verdict(name, "passed", rule(exam) or "")
    except NotSupported as reason:
        verdict = Verdict(name, "not supported", str(reason))
    except NotChecked as reason:
        verdict = Verdict(name, "not checked", str(reason))
    except (Fault, ProtocolError) as fault:
        return _fail(exam, name, fault)
    exam.statuses[name] = verdict.status
    return verdict


def _fail(exam: Exam, name: str, fault: Exception) -> Verdict:
    output = exam.bench.output()
    exam.bench.end()  # its state is unknown, and must not fail the next rule
    exam.statuses[name] = "failed"
    fix = (NATIVE_FIXES if exam.native else PLUGRL_FIXES)[name]
    return Verdict(name, "failed", str(fault), fix, output)
