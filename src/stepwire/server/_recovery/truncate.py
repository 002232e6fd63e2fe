"""on_client_lost="truncate": lost episodes end on their last real observation.

A method that the replacement repeats draws other random numbers than it did the first time. A slot
that a mask leaves out shows its last real observation until it is stepped or reset.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from stepwire._errors import ClientLost
from stepwire._wire import digests
from stepwire._wire import messages as m
from stepwire._wire.agents import ALIVE
from stepwire._wire.features import Feature
from stepwire.server._dialects.client_batch import ClientBatch, Reply, idle_batch
from stepwire.server._recovery.playing import remote_error
from stepwire.server._recovery.policy import Policy, for_replacement
from stepwire.server._recovery.restoring import REPLACING, Restorer
from stepwire.server._state import Recovery, Seat


@dataclass
class _Loss:
    """What is left of a loss. A lost env is cut at its next step, which a mask may put off."""

    hidden: set[int]  # new envs, in whose rows the trainer still sees the lost ones
    owed: set[int]  # those of them whose lost episode has yet to be cut
    first_infos: dict[int, Any]  # from the new envs' reset


class Truncate(Policy):
    """It owns what is left of each seat's loss, and how its replacement is to be reset."""

    needs_observations = True
    restorer: Restorer

    def __init__(self, restorer: Restorer, ended: Collection[int]) -> None:
        """`ended` is always the slots whose episode is over, and which await a reset."""
        super().__init__(restorer)
        self._record, self._ended = restorer.record, ended
        self._losses: dict[Seat, _Loss] = {}
        self._keywords: dict[Seat, dict[str, Any] | None] = {}  # with which its envs are reset
        self._options: dict[Seat, list[Any]] = {}  # with which the trainer last reset each env
        self._rewritten: Reply | None = None  # not what the envs gave, so not for the record

    def record(self, seat: Seat, task: m.Request, reply: Reply, step: int) -> None:
        self._note_keywords(seat, task)
        if reply is not self._rewritten:
            super().record(seat, task, reply, step)

    def _note_keywords(self, seat: Seat, task: m.Request) -> None:
        if type(task) is m.Reset:
            self._keywords[seat] = task.keywords
            if task.options:
                kept = self._options.setdefault(seat, [None] * seat.size)
                for env, op in enumerate(m.ops_of(task, seat.size)):
                    kept[env] = task.options[env] if op else kept[env]
        elif _resets(task):
            self._keywords[seat] = {}

    def _new_episodes(self, seat: Seat) -> m.Reset:
        """The call that would have begun the lost envs' next ones, without a seed or options."""
        self._note_keywords(seat, seat.task)
        return m.Reset(keywords=self._keywords.get(seat))

    def obstacle(self, seat: Seat) -> str:
        return self._record.of(seat).gap(calls_alone=True)

    def unsettled(self, seat: Seat) -> str:
        return (
            "Their lost episodes have yet to end. Step once more." if seat in self._losses else ""
        )

    def recover(self, seat: Seat) -> Recovery:
        yield from self.restorer.repeat_calls(seat, self._record.of(seat).calls_alone(), REPLACING)
        first = yield (reset := self._new_episodes(seat))
        if isinstance(first, m.Failure) and seat in self._options:  # they may need one, as a task
            self._record.add(seat, reset, first, seat.step)
            first = yield (reset := msgspec.structs.replace(reset, options=self._options[seat][:]))
        if not isinstance(first, ClientBatch):
            assert isinstance(first, m.Failure)
            error = remote_error(seat, first, f"to reset when it {REPLACING.why},")
            raise ClientLost(str(error), error.client, seat.slots, seat.step)
        self._record.add(seat, reset, first, seat.step)
        if seat.last:
            envs = set(range(seat.size))
            owed = {env for env in envs if seat.start + env not in self._ended}
            self._losses[seat] = _Loss(envs, owed, first.infos_by_env())
        if diverted := self.divert(seat):
            return (yield from diverted)
        return (yield from self.carry_out(seat, for_replacement(seat.task)))

    def diverts(self, seat: Seat) -> bool:
        return seat in self._losses or super().diverts(seat)

    def divert(self, seat: Seat) -> Recovery | None:
        if seat in self._losses and isinstance(seat.task, m.Advance):
            return self._cut_lost_episodes(seat, seat.task, self._losses[seat])
        return super().divert(seat)

    def _cut_lost_episodes(self, seat: Seat, task: m.Advance, loss: _Loss) -> Recovery:
        """No new env takes a step that was meant for a lost one."""
        ops = m.ops_of(task, seat.size)
        cut = {env for env in loss.owed if ops[env] == m.STEP}
        request = task
        if cut and Feature.MASK not in seat.client.features:  # so all of its envs start anew
            cut, request = set(range(seat.size)), self._new_episodes(seat)
        elif cut:
            others = bytes(m.SKIP if env in cut else op for env, op in enumerate(ops))
            request = msgspec.structs.replace(task, ops=others)
        reply = self._rewritten = yield from self.carry_out(seat, request)
        self._record.add(seat, request, reply, seat.step)
        if not isinstance(reply, ClientBatch):
            return reply
        if type(request) is not type(task):
            loss.first_infos = reply.infos_by_env()
            count = seat.size * m.length_of(task)
            reply = self._rewritten = idle_batch(reply.seq, count, reply.observations)
            reply.digests = digests.no_records(seat.size, m.length_of(task))

        idle = {env for env in loss.hidden if ops[env] == m.SKIP}
        reply.stand_ins = sorted(idle | cut)
        loss.hidden = idle if _resets(task) else idle | cut
        loss.owed &= idle
        _show_lost_envs(seat, task, reply, cut, loss)
        if not loss.hidden:
            del self._losses[seat]
        return reply


def _resets(task: m.Request) -> bool:
    """Whether an env whose episode ends is reset within the request."""
    return any(task.reset_if) if isinstance(task, m.Chunk) else getattr(task, "autoreset", False)


def _show_lost_envs(
    seat: Seat, task: m.Advance, reply: ClientBatch, cut: set[int], loss: _Loss
) -> None:
    """Change a replacement's reply into what the trainer must see of the lost envs."""
    assert seat.last
    layout, length = seat.client.dialect.layout, m.length_of(task)
    last_seen = seat.last.rows(layout, seat.size)
    # A client that answers in two messages may have ended episodes with the first.
    unfinished = seat.unfinished or idle_batch(0, seat.size * length, [])
    real_ends = {final.env: final for final in unfinished.finals}
    outcomes, real_outcomes = reply.outcomes(seat.size), unfinished.outcomes(seat.size)
    infos, finals = reply.infos or {}, list(reply.finals)
    reply.cut = [*reply.cut, *cut - real_ends.keys()]
    for env in cut:
        mark = {} if env in real_ends else {"client_lost": True}
        absent = {ALIVE: False} if seat.client.agents else {}
        final = real_ends.get(env) or m.Final(env, last_seen[env], mark | absent)
        last_seen[env] = final.observation
        if mark:
            outcomes[2][env, -1] = True
        else:
            for column, real in zip(outcomes, real_outcomes, strict=True):
                column[env] = real[env]
        infos[env] = {**loss.first_infos.get(env, {}), **mark} if _resets(task) else final.info
        finals += [final] if _resets(task) else []
    reply.rewards, reply.terminated, reply.truncated = (column.tobytes() for column in outcomes)
    reply.infos = {env: info for env, info in infos.items() if info}
    reply.finals = sorted(finals, key=lambda final: final.env)
    reply.replace_rows(
        layout, seat.size, {env: last_seen[env] for env in loss.hidden}, seat.client.codec
    )
