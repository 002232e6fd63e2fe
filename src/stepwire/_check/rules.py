"""Takes a client through the rules, in an order that starts its command as seldom as can be."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from stepwire._check import agent_rules, feature_rules, lifecycle, recovery, steps
from stepwire._check.context import CheckContext
from stepwire._check.verdicts import (
    FAULTS,
    NATIVE_FIXES,
    PLUGRL_FIXES,
    NotChecked,
    NotSupported,
    Verdict,
    rule_of,
)
from stepwire._wire.features import Feature

# It raises, or passes and may return a note.
Rule: TypeAlias = Callable[[CheckContext], str | None]

_FEATURES: dict[str, Rule] = {
    Feature.COLUMNS: feature_rules.columns,  # first, since a server that can use it always does
    Feature.RESET_MASK: feature_rules.reset_mask,
    Feature.DISABLED: feature_rules.disabled,
    Feature.NEXT_STEP: feature_rules.next_step,
    Feature.NO_AUTORESET: feature_rules.no_autoreset,
    Feature.MASK: feature_rules.mask,
    Feature.CHUNK: feature_rules.chunk,
    Feature.CALL: feature_rules.call,
    Feature.ANY_DTYPE: feature_rules.any_dtype,
    Feature.LZ4: feature_rules.lz4,
    Feature.DIGEST: feature_rules.digest,
    Feature.SUB_STEPS: feature_rules.sub_steps,
    Feature.REPLAY: recovery.replay,
    Feature.FINGERPRINT: recovery.fingerprint,
    Feature.REBUILD: recovery.rebuild,
    Feature.RESUME: feature_rules.resume,
    Feature.TABLE: feature_rules.table,
}


def run_rules(context: CheckContext) -> Iterator[Verdict]:
    yield _try(context, "join", lifecycle.join)
    if not context.passed("join"):
        return
    yield from _first_run(context)
    # After `stop` the command starts anew, so `seeding` compares two processes.
    rules: dict[str, Rule] = {
        "resync": lifecycle.resync,
        "stop": lifecycle.stop,
        "retry": lifecycle.retry,
        "seeding": steps.seeding,
    }
    if context.native:
        rules |= {
            str(name): rule if name in context.features else _unlisted
            for name, rule in _FEATURES.items()
        }
        if Feature.AGENTS in context.features:
            rules["agents"] = agent_rules.agents
        if Feature.RESUME not in context.features:
            rules["lost link"] = lifecycle.lost_link
        rules["refusal"] = lifecycle.refusal
    else:
        rules["chunk"] = feature_rules.summed_chunk
    rules["token"] = lifecycle.token
    for name, rule in rules.items():
        yield _try(context, name, rule)


def _first_run(context: CheckContext) -> Iterator[Verdict]:
    """One run tries several rules, and ends at the first that is broken."""
    rules: dict[str, Rule] = dict.fromkeys(("messages", "shapes", "dtypes"), _survived)
    if context.native:
        rules["bounds"] = _survived
    rules["terminal observations"] = steps.terminal_observations
    if not context.native:
        rules["reuse-feedback-obs"] = steps.reuse
    failure = None
    try:
        steps.first_run(context)
    except FAULTS as fault:
        name = rule_of(fault) if rule_of(fault) in rules else "messages"
        failure = _fail(context, name, fault)
    for name, rule in rules.items():
        yield failure if failure and failure.rule == name else _try(context, name, rule)


def _survived(context: CheckContext) -> None:
    context.reference()


def _unlisted(context: CheckContext) -> None:
    raise NotSupported


def _try(context: CheckContext, name: str, rule: Rule) -> Verdict:
    try:
        verdict = Verdict(name, "passed", rule(context) or "")
    except NotSupported as reason:
        verdict = Verdict(name, "not supported", str(reason))
    except NotChecked as reason:
        verdict = Verdict(name, "not checked", str(reason))
    except FAULTS as fault:
        return _fail(context, name, fault)
    context.statuses[name] = verdict.status
    return verdict


def _fail(context: CheckContext, name: str, fault: Exception) -> Verdict:
    output = context.harness.output()
    context.harness.end()  # its state is unknown, and must not fail the next rule
    context.statuses[name] = "failed"
    fix = (NATIVE_FIXES if context.native else PLUGRL_FIXES)[name]
    return Verdict(name, "failed", str(fault), fix, output)
