"""A rule for each optional feature. Each leans on another only if that one has passed."""

import copy
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from stepwire._check.context import CheckContext
from stepwire._check.peer import HORIZON
from stepwire._check.rollout import Rollout
from stepwire._check.steps import count_episodes
from stepwire._check.verdicts import Fault, NotChecked, NotSupported
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wire.sub_steps import success_in
from stepwire._wording import printable
from stepwire.server._batch import Batch

FEW = 4
_AT_THE_END = m.IF_TERMINATED | m.IF_TRUNCATED
NO_SUCH = "stepwire_check"


def columns(context: CheckContext) -> str:
    repeatable = _infos_repeat(context)
    rollout = context.run(context.rollout(Feature.COLUMNS))
    if not rollout.peer.sent_frames:
        raise Fault("it sent no frame")
    return _compare_with_infos(context, rollout, "as columns", repeatable)


def _infos_repeat(context: CheckContext) -> bool:
    """An info may hold a time or a count, which no two runs share."""
    first = context.reference()
    return context.passed("seeding") and context.run(context.rollout()).infos == first.infos


def _compare_with_infos(context: CheckContext, rollout: Rollout, how: str, repeatable: bool) -> str:
    first, note = context.reference(), context.compare(rollout, how)
    if repeatable and rollout.infos != first.infos:
        step = next(at for at, infos in enumerate(rollout.infos) if infos != first.infos[at])
        raise Fault(
            f"its infos or final observations differ from its results' at request {step + 1}"
        )
    return note or ("" if repeatable else "but its infos vary, and were not compared")


def table(context: CheckContext) -> str:
    if not (context.passed("columns") and Feature.ANY_DTYPE in context.features):
        raise NotChecked("columns must work first, and it must list any_dtype")
    first = context.reference().peer
    if not (first.observations.fixed and first.actions.fixed):
        raise NotSupported("its spaces are not all arrays, so it is never given a table")
    with context.harness.on_shared_memory():
        repeatable = _infos_repeat(context)
        wanted = [Feature.DIGEST] * context.passed("digest")
        rollout = context.rollout(*wanted)
        with rollout.peer.at_a_table() as driver:
            note = _compare_with_infos(context, context.run(rollout), "in a table", repeatable)
            if context.passed("mask"):
                rollout = context.rollout(*wanted)
                for turn in range(3 * FEW):
                    _masked_step(context, rollout, turn)
                context.compare(rollout, "in a table, with some steps masked")
            if context.passed("chunk"):
                rollout = context.rollout(*wanted)
                fields = {"success_keys": ("success",)} if context.passed("sub_steps") else {}
                rollout.chunk(2, m.ALWAYS, rollout.seeds(), **fields)
                context.compare(context.run(rollout, FEW), "in a table, after a chunk")
    return note or ("" if driver.answered else "though it gave every answer on its link")


def reset_mask(context: CheckContext) -> str:
    rollout = context.run(context.rollout(), FEW)
    rollout.reset((), seeds=rollout.seeds())
    rollout.reset(rollout.envs[-rollout.width :], seeds=rollout.seeds())
    return context.compare(context.run(rollout, FEW), "after a reset of only the last env")


def _mode(context: CheckContext, mode: str) -> str:
    count_episodes(context)
    return context.compare(context.run(context.rollout(mode=mode)), f"under {mode}")


def disabled(context: CheckContext) -> str:
    return _mode(context, "disabled")


def next_step(context: CheckContext) -> str:
    return _mode(context, "next_step")


def no_autoreset(context: CheckContext) -> None:
    if not context.passed("disabled"):
        raise NotChecked("disabled must work first")
    rollout = context.rollout(mode="disabled")
    for _ in range(context.most_steps):
        ended = bool(rollout.over)
        rollout.step()
        if ended:
            return
    raise NotChecked(f"no episode ended in {context.most_steps} steps; raise --steps")


def mask(context: CheckContext) -> str:
    rollout = context.rollout()
    for turn in range(context.steps):
        _masked_step(context, rollout, turn)
    return context.compare(rollout, "with some steps masked")


def _masked_step(context: CheckContext, rollout: Rollout, turn: int) -> None:
    chosen = [env for env in rollout.envs if (env // rollout.width + turn) % 3]
    rollout.go_on(context.passed("reset_mask"), chosen)


def chunk(context: CheckContext) -> str:
    rollout = context.rollout()
    if not all(leaf.fixed for leaf in rollout.peer.actions.leaves):
        raise NotChecked("its actions cannot be sent in chunks")
    ends = _episode_ends(context)
    for length in _chunk_lengths(context):
        rollout.chunk(length, _AT_THE_END)
    context.compare(rollout, "in chunks")
    # The dialect checks which envs were reset.
    for rule in (0, m.IF_TERMINATED, m.IF_TRUNCATED):
        rollout.begin().chunk((ends[0] if ends else 0) + 2, rule)
    rollout.chunk(2, m.ALWAYS, rollout.seeds())
    return context.compare(context.run(rollout, FEW), "after a chunk that ended in a seeded reset")


def _episode_ends(context: CheckContext) -> list[int]:
    return sorted(
        {
            number
            for events in context.reference().events
            for number, event in enumerate((e for e in events if e.reward is not None), 1)
            if event.ends
        }
    )


def _chunk_lengths(context: CheckContext) -> Iterator[int]:
    """A chunk that ends where an episode does gives just what single steps gave."""
    ends, done = _episode_ends(context), 0
    while done < min(context.reference().taken):
        yield (length := min([FEW, *(end - done for end in ends if end > done)]))
        done += length


def sub_steps(context: CheckContext) -> str:
    if not context.passed("chunk"):
        raise NotChecked("chunks must work first")
    told, note = _successes(context, every_step=True)
    # An info may hold a time or a count, which no two runs share.
    repeatable = context.passed("seeding") and _successes(context, every_step=True)[0] == told
    if _successes(context, every_step=False)[0] != told and repeatable:
        raise Fault("its `successes` are not the same without `every_step`")
    return note


def _successes(context: CheckContext, every_step: bool) -> tuple[list[Any], str]:
    """Of a run in chunks, with a note for the verdict. Any key of its infos will do for success."""
    infos = context.first_step.infos.values() if context.first_step else ()
    keys = tuple(sorted({"success"}.union(k for info in infos for k in info if type(k) is str)))
    rollout, told = context.rollout(*[Feature.DIGEST] * context.passed("digest")), []
    for length in _chunk_lengths(context):
        fields = {"success_keys": keys, "every_step": every_step} if length > 1 else {}
        if found := rollout.chunk(length, _AT_THE_END, None, **fields).sub_steps:
            told.append(found.successes.tolist())
            for (at, each), env in product(enumerate(found.infos), rollout.envs):
                if found.successes[env, at] != success_in(each.get(env, {}), keys):
                    raise Fault(f"env {env}'s `successes` are not what its `infos` say")
    return told, context.compare(rollout, "with its sub-steps")


def summed_chunk(context: CheckContext) -> None:
    """A PlugRL client's."""
    first, harness = context.reference(), context.harness
    if first.size > 1:
        raise NotSupported("in lockstep, only a client with one env can take chunks")
    harness.settings.options["action_horizon"] = HORIZON
    try:
        rollout = Rollout(harness.seat(harness.new_connection()), first.mode).begin()
    finally:
        harness.settings.options["action_horizon"] = 1
    for _ in range(context.steps // HORIZON + FEW):
        rollout.chunk(HORIZON, _AT_THE_END)


def call(context: CheckContext) -> str:
    rollout = context.rollout()
    envs = list(rollout.envs)
    numbers = [env // rollout.width for env in envs]  # one env's agents share its attributes

    def ask(op: m.CallOp, name: str, *args: Any) -> Any:
        return rollout.peer.ask(m.Call(op, name, envs, list(args)))

    def expect(reply: Any, right: list[Any], what: str) -> None:
        if isinstance(reply, m.Failure) or repr(reply.values) != repr(right):
            found = reply.message if isinstance(reply, m.Failure) else reply.values
            raise Fault(f"{what} gave {printable(found, 200)}, not {printable(right, 200)}")

    if not isinstance(ask("has", f"_{NO_SUCH}"), m.Failure):
        raise Fault("it did not refuse a name that begins with an underscore")
    has, missing = ask("has", NO_SUCH), ask("get", NO_SUCH)
    if not isinstance(missing, m.Failure):
        raise Fault("`get` returned values for an attribute that does not exist")
    # Envs that live behind something else may be out of reach, and then the client says so.
    declined = ""
    if isinstance(has, m.Failure):
        declined = f"but it declines `has`: {printable(has.message, 200)}"
    else:
        expect(has, [False] * rollout.size, "`has` for an attribute that does not exist")
        if not missing.missing_attribute:
            raise Fault("`get` failed without `missing_attribute` for one that does not exist")
        if isinstance(reply := ask("set", NO_SUCH, *numbers), m.Failure):
            declined = f"but it declines to `set` a new attribute: {printable(reply.message, 200)}"
        else:
            expect(ask("get", NO_SUCH), numbers, "`get` after `set`")
    return context.compare(context.run(rollout, FEW), "after calls") or declined


def any_dtype(context: CheckContext) -> str:
    rollout = context.rollout()
    for leaf in rollout.peer.actions.leaves:
        if leaf.dtype.kind in "fi":
            rollout.retype[leaf.dtype] = f"<{leaf.dtype.kind}{4 if leaf.dtype.itemsize == 8 else 8}"
    if not rollout.retype:
        raise NotChecked("its actions are neither floats nor signed integers")
    batch = rollout.step()
    if not context.passed("seeding"):
        return context.compare(rollout, "")

    def numbers(batch: Batch) -> list[Any]:
        layout = rollout.peer.observations
        pairs = zip(layout.leaves, layout.split(batch.observations), strict=True)
        return [batch.rewards, *(column for leaf, column in pairs if leaf.dtype.kind == "f")]

    assert context.first_step
    # An env may compute in its action's precision, so the results need only be close.
    for ours, theirs in zip(numbers(batch), numbers(context.first_step), strict=True):
        if not np.allclose(ours, theirs, 1e-3, 1e-4):
            dtypes = " and ".join(rollout.retype.values())
            raise Fault(f"the same actions had another effect when sent as {dtypes}")
    return ""


def lz4(context: CheckContext) -> str:
    rollout = context.run(context.rollout(Feature.LZ4), FEW)
    unused = "" if rollout.peer.dialect.has_compressed else "though it compressed nothing"
    return context.compare(rollout, "with compression") or unused


def digest(context: CheckContext) -> None:
    rollout = context.run(context.rollout(Feature.DIGEST))  # which verifies every record
    if context.passed("mask"):
        for turn in range(FEW):
            _masked_step(context, rollout, turn)
    if context.passed("chunk"):
        rollout.begin().chunk(FEW, m.ALWAYS)


def resume(context: CheckContext) -> str:
    rollout, harness = context.rollout(), context.harness

    def reconnect(wait: bool) -> None:
        old = rollout.peer
        harness.cut(old)
        new = harness.next_connection("a new connection after a dropped link")
        if wait:
            new.dismiss("wait")
            new = harness.next_connection("a new connection after a stop with the code wait")
        if not new.native or new.join.id != old.join.id or new.join.run != harness.settings.run:
            raise Fault("it came back with another `id`, or without the `run` from its `welcome`")
        rollout.peer = harness.seat(new, old.granted)
        new.resume(old)

    dialect = copy.copy(rollout.peer.dialect)  # which has not heard what the reply announces
    rollout.step()
    before, rollout.peer.dialect = rollout.result, dialect
    reconnect(wait=False)
    after = rollout.ask(rollout.request)  # as if the reply had been lost
    fields = "observations", "rewards", "terminated", "truncated"
    if any(_plain(getattr(before, name)) != _plain(getattr(after, name)) for name in fields):
        raise Fault("it gave another reply to a repeated request")
    context.run(rollout, FEW)
    reconnect(wait=context.passed("retry"))  # and now with nothing lost
    return context.compare(context.run(rollout, FEW), "after two dropped links")


def _plain(field: Any) -> Any:
    if isinstance(field, (list, tuple)):
        return [
            bytes(part) if isinstance(part, (bytes, memoryview)) else repr(part.packed)
            for part in field
        ]
    return field
