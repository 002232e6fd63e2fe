"""A rule for each optional feature. Each leans on another only if that one has passed."""

from typing import Any

import numpy as np

from stepwire._check.exam import Exam
from stepwire._check.peer import HORIZON
from stepwire._check.play import Play
from stepwire._check.steps import count_episodes
from stepwire._check.verdicts import Fault, NotChecked, NotSupported
from stepwire._errors import printable
from stepwire._wire import messages as m
from stepwire.server._batch import Batch

_FEW = 4
_AT_THE_END = m.IF_TERMINATED | m.IF_TRUNCATED
_NO_SUCH = "stepwire_check"


def reset_mask(exam: Exam) -> str:
    play = exam.run(exam.play(), _FEW)
    play.reset((), seeds=play.seeds())
    play.reset({play.size - 1}, seeds=play.seeds())
    return exam.compare(exam.run(play, _FEW), "after a reset of only the last env")


def _mode(exam: Exam, mode: str) -> str:
    count_episodes(exam)
    return exam.compare(exam.run(exam.play(mode=mode)), f"under {mode}")


def disabled(exam: Exam) -> str:
    return _mode(exam, "disabled")


def next_step(exam: Exam) -> str:
    return _mode(exam, "next_step")


def no_autoreset(exam: Exam) -> None:
    if not exam.passed("disabled"):
        raise NotChecked("disabled must work first")
    play = exam.play(mode="disabled")
    for _ in range(exam.most_steps):
        ended = bool(play.over)
        play.step()
        if ended:
            return
    raise NotChecked(f"no episode ended in {exam.most_steps} steps; raise --steps")


def mask(exam: Exam) -> str:
    play = exam.play()
    for turn in range(exam.steps):
        _masked_step(exam, play, turn)
    return exam.compare(play, "with some steps masked")


def _masked_step(exam: Exam, play: Play, turn: int) -> None:
    play.go_on(exam.passed("reset_mask"), [env for env in play.envs if (env + turn) % 3])


def chunk(exam: Exam) -> str:
    play = exam.play()
    if not all(leaf.fixed for leaf in play.peer.actions.leaves):
        raise NotChecked("its actions cannot be sent in chunks")
    # A chunk that ends where an episode does gives just what single steps gave.
    ends = sorted(
        {
            number
            for events in exam.reference().events
            for number, event in enumerate((e for e in events if e.reward is not None), 1)
            if event.ends
        }
    )
    steps = min(exam.reference().taken)
    while (done := play.taken[0]) < steps:
        play.chunk(min([_FEW, *(end - done for end in ends if end > done)]), _AT_THE_END)
    exam.compare(play, "in chunks")
    # The dialect checks which envs were reset.
    for rule in (0, m.IF_TERMINATED, m.IF_TRUNCATED):
        play.begin().chunk((ends[0] if ends else 0) + 2, rule)
    play.chunk(2, m.ALWAYS, play.seeds())
    return exam.compare(exam.run(play, _FEW), "after a chunk that ended in a seeded reset")


def summed_chunk(exam: Exam) -> None:
    """A PlugRL client's."""
    first, bench = exam.reference(), exam.bench
    if first.size > 1:
        raise NotSupported("in lockstep, only a client with one env can take chunks")
    bench.terms.horizon = HORIZON
    try:
        play = Play(bench.seat(bench.knock()), first.mode).begin()
    finally:
        bench.terms.horizon = 1
    for _ in range(exam.steps // HORIZON + _FEW):
        play.chunk(HORIZON, _AT_THE_END)


def call(exam: Exam) -> str:
    play = exam.play()
    envs = list(play.envs)

    def ask(op: m.CallOp, name: str, *args: Any) -> Any:
        return play.peer.ask(m.Call(op, name, envs, list(args)))

    def expect(reply: Any, right: list[Any], what: str) -> None:
        if isinstance(reply, m.Failure) or repr(reply.values) != repr(right):
            found = reply.message if isinstance(reply, m.Failure) else reply.values
            raise Fault(f"{what} gave {printable(found, 200)}, not {printable(right, 200)}")

    if not isinstance(ask("has", f"_{_NO_SUCH}"), m.Failure):
        raise Fault("it did not refuse a name that begins with an underscore")
    has, missing = ask("has", _NO_SUCH), ask("get", _NO_SUCH)
    if not isinstance(missing, m.Failure):
        raise Fault("`get` returned values for an attribute that does not exist")
    # Envs that live behind something else may be out of reach, and then the client says so.
    declined = ""
    if isinstance(has, m.Failure):
        declined = f"but it declines `has`: {printable(has.message, 200)}"
    else:
        expect(has, [False] * play.size, "`has` for an attribute that does not exist")
        if not missing.missing_attribute:
            raise Fault("`get` failed without `missing_attribute` for one that does not exist")
        if isinstance(reply := ask("set", _NO_SUCH, *envs), m.Failure):
            declined = f"but it declines to `set` a new attribute: {printable(reply.message, 200)}"
        else:
            expect(ask("get", _NO_SUCH), envs, "`get` after `set`")
    return exam.compare(exam.run(play, _FEW), "after calls") or declined


def any_dtype(exam: Exam) -> str:
    play = exam.play()
    for leaf in play.peer.actions.leaves:
        if leaf.dtype.kind in "fi":
            play.retype[leaf.dtype] = f"<{leaf.dtype.kind}{4 if leaf.dtype.itemsize == 8 else 8}"
    if not play.retype:
        raise NotChecked("its actions are neither floats nor signed integers")
    batch = play.step()
    if not exam.passed("seeding"):
        return exam.compare(play, "")

    def numbers(batch: Batch) -> list[Any]:
        layout = play.peer.observations
        pairs = zip(layout.leaves, layout.split(batch.observations), strict=True)
        return [batch.rewards, *(column for leaf, column in pairs if leaf.dtype.kind == "f")]

    assert exam.first_step
    # An env may compute in its action's precision, so the results need only be close.
    for ours, theirs in zip(numbers(batch), numbers(exam.first_step), strict=True):
        if not np.allclose(ours, theirs, 1e-3, 1e-4):
            dtypes = " and ".join(play.retype.values())
            raise Fault(f"the same actions had another effect when sent as {dtypes}")
    return ""


def lz4(exam: Exam) -> str:
    play = exam.run(exam.play("lz4"), _FEW)
    unused = "" if play.peer.compressed else "though it compressed nothing"
    return exam.compare(play, "with compression") or unused


def digest(exam: Exam) -> None:
    play = exam.run(exam.play("digest"))  # which verifies every record
    if exam.passed("mask"):
        for turn in range(_FEW):
            _masked_step(exam, play, turn)
    if exam.passed("chunk"):
        play.begin().chunk(_FEW, m.ALWAYS)


def replay(exam: Exam) -> None:
    for needed in ("digest", "mask", "reset_mask"):
        if needed not in exam.features:
            raise Fault(f"it does not list {needed}")
    if not exam.passed("digest") or exam.statuses["seeding"] == "failed":
        raise NotChecked("digest and seeding must work first")
    play = exam.play("digest", "replay")

    def generators(reset: list[int]) -> list[Any]:
        reported = dict(play.result.generators or ())
        if sorted(reported) != reset:
            raise Fault(f"it reset envs {reset}, and sent `generators` for {sorted(reported)}")
        return [reported.get(env) for env in play.envs]

    if play.mode == "same_step":
        for _ in range(exam.steps):
            generators(sorted(play.step().finals))
    play.reset()
    states = generators(list(play.envs))
    script: list[tuple[m.Advance, bytes]] = [(m.Reset(generators=states), play.result.digests)]
    for _ in range(_FEW):
        if not play.over:
            play.step()
            script.append((play.request, play.result.digests))
    play.reset(seeds=play.seeds(1))
    for number, (request, recorded) in enumerate(script):
        request.seq, request.quiet = 0, True
        if play.ask(request).digests != recorded:
            where = f"step {number}" if number else "the reset"
            raise Fault(f"with its generators restored, an episode differed at {where}")


def resume(exam: Exam) -> str:
    play, bench = exam.play(), exam.bench

    def reconnect(wait: bool) -> None:
        old = play.peer
        bench.cut(old)
        new = bench.arrival("a new connection after a dropped link")
        if wait:
            new.dismiss("wait")
            new = bench.arrival("a new connection after a stop with the code wait")
        if not new.native or new.join.id != old.join.id or new.join.run != bench.terms.run:
            raise Fault("it came back with another `id`, or without the `run` from its `welcome`")
        play.peer, new.seq = bench.seat(new), old.seq

    play.step()
    before = play.result
    reconnect(wait=False)
    after = play.ask(play.request)  # as if the reply had been lost
    fields = "observations", "rewards", "terminated", "truncated"
    if any(_plain(getattr(before, name)) != _plain(getattr(after, name)) for name in fields):
        raise Fault("it gave another reply to a repeated request")
    exam.run(play, _FEW)
    reconnect(wait=exam.passed("retry"))  # and now with nothing lost
    return exam.compare(exam.run(play, _FEW), "after two dropped links")


def _plain(field: Any) -> Any:
    if isinstance(field, (list, tuple)):
        return [
            bytes(part) if isinstance(part, (bytes, memoryview)) else repr(part) for part in field
        ]
    return field
