"""Drives a client's envs, and writes down what each one gives.

The check cannot know what an env should give. But an env's n-th action is the same in every
rollout, so a seeded env must give the same events however it is driven.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwire._check.peer import Peer
from stepwire._check.verdicts import Fault
from stepwire._errors import Diverged
from stepwire._wire import digests, sub_steps, values
from stepwire._wire import messages as m
from stepwire._wire.actions import pack_actions
from stepwire._wire.features import Feature
from stepwire._wording import printable
from stepwire.server._batch import Batch
from stepwire.server._dialects.client_batch import ClientBatch
from stepwire.server._state import PendingStep
from stepwire.server._stepping.assembly import assemble
from stepwire.server._stepping.chunk_parts import gather
from stepwire.server._stepping.verify import Verifier

# Past a signed 32-bit int, as half of the seeds that SB3 draws are.
SEED = 3_000_000_000
_DISTINCT_ACTIONS = 4099


class Event(NamedTuple):
    """A step, or with no reward a reset. Inside a chunk there may be no observation."""

    observation: int | None  # a digest
    reward: str | None = None  # as text, so that NaN equals itself
    terminated: bool = False
    truncated: bool = False

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated


class Rollout:
    """One run of a client's envs. It owns the events that each has given so far."""

    def __init__(self, peer: Peer, mode: str) -> None:
        self.peer, self.mode = peer, mode
        self.size = peer.dialect.size
        self.envs = range(self.size)
        agents = peer.client.agents
        self.width = len(agents or (None,))  # the slots of one env, which go together
        self.firsts = self.envs[:: self.width]
        self.events: list[list[Event]] = [[] for _ in self.envs]
        self.infos: list[Any] = []  # of each request, with its final ones, as msgpack
        self.taken = [0] * self.size
        self.over: set[int] = set()  # ended, and not yet reset
        self.retype: dict[np.dtype[Any], str] = {}  # other dtypes to send actions in
        self.request: m.Advance
        self.result: ClientBatch
        own = [each.actions for each in agents.spaces] if agents else [peer.actions]
        self._spaces = [copy.deepcopy(layout.space) for layout in own]
        for seed, space in enumerate(self._spaces):
            space.seed(seed)
        self._samples: list[list[Any]] = []

    def seeds(self, offset: int = 0) -> list[Any] | None:
        """Counting up, since some vector envs take only the first."""
        if Feature.SEED not in self.peer.features:
            return None
        return [SEED + offset * self.size + env for env in self.envs]

    def begin(self) -> "Rollout":
        self.reset(seeds=self.seeds())
        return self

    def reset(self, envs: Collection[int] | None = None, **fields: Any) -> Batch:
        ops = [m.RESET if envs is None or env in envs else m.SKIP for env in self.envs]
        request = m.Reset(ops=bytes(ops) if m.SKIP in ops else None, **fields)
        return self._advance(request, ops, None)

    def step(self, envs: Collection[int] | None = None) -> Batch:
        """In the rollout's mode. Under next_step, an env that has ended is reset instead."""
        resets = self.over if self.mode == "next_step" else ()
        ops = [
            m.SKIP if envs is not None and env not in envs else m.RESET if env in resets else m.STEP
            for env in self.envs
        ]
        columns = [column[0] for column in self._actions(1)]
        request = m.Step(self._pack(columns), self.mode == "same_step")
        request.ops = None if set(ops) == {m.STEP} else bytes(ops)
        return self._advance(request, ops, columns)

    def abandon_step(self) -> None:
        """Send a step, and do not wait for the answer."""
        actions = self._pack([column[0] for column in self._actions(1)])
        self.peer.send(m.Step(actions, self.mode == "same_step"))

    def chunk(self, length: int, rule: int, seeds: list[Any] | None = None, **fields: Any) -> Batch:
        columns = [np.stack(column, axis=1) for column in self._actions(length)]
        request = m.Chunk(self._pack(columns), length, bytes([rule]) * self.size, seeds, **fields)
        return self._advance(request, [m.STEP] * self.size, columns)

    def go_on(self, masks: bool, envs: Collection[int] | None = None) -> Batch | None:
        """A step, after any resets that are left to the trainer. None if those need `masks`."""
        if self.mode == "disabled" and self.over:
            if not masks and len(self.over) < self.size:
                return None
            self.reset(set(self.over))
        return self.step(envs)

    def _actions(self, length: int) -> list[list[Any]]:
        """For each leaf, a column for each sub-step."""
        rows = [[self._action(env, at) for env in self.envs] for at in range(length)]
        columns = []
        for index, leaf in enumerate(self.peer.actions.leaves):
            steps: list[Any] = [[action[index] for action in row] for row in rows]
            dtype = self.retype.get(leaf.dtype, leaf.dtype)
            columns.append([np.array(step, dtype) for step in steps] if leaf.fixed else steps)
        return columns

    def _action(self, env: int, ahead: int) -> list[Any]:
        index = (self.taken[env] + ahead) * self.size + env
        index %= _DISTINCT_ACTIONS * self.width
        while len(self._samples) <= index:
            space = self._spaces[len(self._samples) % self.width]
            self._samples.append(self.peer.actions.split(space.sample()))
        return self._samples[index]

    def _pack(self, columns: Sequence[Any]) -> list[Any]:
        return pack_actions(self.peer.actions, columns, slice(None), False, values.PLAIN)

    def ask(self, request: m.Advance) -> ClientBatch:
        reply = self.peer.ask(request)
        if isinstance(reply, m.Failure):
            kind = type(request).__name__.lower()
            raise Fault(f"it answered a `{kind}` with a failure: {printable(reply.message)}")
        assert isinstance(reply, ClientBatch)
        self.request, self.result = request, reply
        return reply

    def _advance(self, request: m.Advance, ops: list[int], columns: Any) -> Batch:
        layout, shape = self.peer.observations, (self.size, m.length_of(request))
        result = self.ask(request)
        replies = {self.peer.place: result}
        batch, _ = assemble(layout, replies, shape)
        if isinstance(request, m.Chunk) and sub_steps.are_asked_for(request):
            asked = PendingStep(shape, {})
            asked.success_keys, asked.every_step = request.success_keys, request.every_step
            batch.sub_steps = gather(layout, asked, replies, batch)
        self.infos.append(m.to_msgpack(values.PLAIN.pack([batch.infos, batch.finals])))
        shown = digests.digest_rows(layout, layout.split(batch.observations), [0] * self.size)
        finals = {env: digests.digest(layout, final[0]) for env, final in batch.finals.items()}
        if Feature.DIGEST in self.peer.granted:
            given = shape if isinstance(request, m.Chunk) else shape[:1]
            self._verify(PendingStep(given, {}, columns, ops=np.array(ops)), batch)
        seeds = getattr(request, "seeds", None)
        for env, op in enumerate(ops):
            if op == m.STEP:
                self._stepped(env, batch, finals.get(env, shown[env]))
            else:
                self._idled(env, op, batch, shown[env])
            if op == m.RESET or env in finals:
                if seeds:
                    self.events[env], self.taken[env] = [], 0
                self.events[env].append(Event(shown[env]))
                self.over.discard(env)
        return batch

    def _stepped(self, env: int, batch: Batch, last: int) -> None:
        outcomes = (
            each[env].tolist() for each in (batch.rewards, batch.terminated, batch.truncated)
        )
        steps = [
            Event(None, repr(reward), *flags) for reward, *flags in zip(*outcomes, strict=True)
        ]
        layout = self.peer.observations
        for at, shown in enumerate(batch.sub_steps.observations if batch.sub_steps else ()):
            seen = digests.digest(layout, layout.row(shown, env))
            steps[at] = steps[at]._replace(observation=seen)
        self.events[env] += [*steps[:-1], steps[-1]._replace(observation=last)]
        self.taken[env] += len(steps)
        if any(step.ends for step in steps):
            self.over.add(env)

    def _idled(self, env: int, op: int, batch: Batch, shown: int) -> None:
        if batch.rewards[env].any() or batch.terminated[env].any() or batch.truncated[env].any():
            raise Fault(f"env {env} was not to step, yet it has a reward or a flag")
        if op == m.SKIP and shown != self.events[env][-1].observation:
            raise Fault(f"env {env} was not to be touched, yet its observation changed")
        if op == m.SKIP and env in batch.infos:
            raise Fault(f"env {env} was not to be touched, yet it has an info")

    def _verify(self, pending: PendingStep, batch: Batch) -> None:
        verifier = Verifier([self.peer.place], self.peer.observations, self.peer.actions)
        verifier.note_actions(pending)
        try:
            verifier.check_batch(batch, self.result, None, 0)
        except Diverged as error:
            raise Fault(f"env {error.slots[0]}'s record has the wrong {error.field}") from None

    def compare(self, first: "Rollout", how: str) -> None:
        """Raise unless every env gave what it gave in the first rollout, as far as both went."""
        for env, pair in enumerate(zip(self.events, first.events, strict=True)):
            steps = 0
            for ours, theirs in zip(*pair, strict=False):
                steps += theirs.reward is not None
                for field, one, other in zip(Event._fields, ours, theirs, strict=True):
                    if one != other and (field, one) != ("observation", None):
                        when = "step" if theirs.reward is not None else "the reset after step"
                        where = f"at {when} {steps}" if steps else "at the first reset"
                        raise Fault(
                            f"{how}, env {env} differs from the first run with the same seed and "
                            f"actions: in its {field} {where}"
                        )
