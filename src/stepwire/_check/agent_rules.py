"""The rule for a client whose envs have several agents."""

import numpy as np

from stepwire._check.context import CheckContext
from stepwire._check.rollout import Rollout
from stepwire._check.verdicts import Fault
from stepwire._wire import digests
from stepwire._wire.agents import ALIVE, blank
from stepwire.server._batch import Batch


def agents(context: CheckContext) -> str:
    """The dialect has already checked that an env's slots end together."""
    rollout = context.rollout()
    seeds = rollout.seeds()
    if seeds:  # only the first slot's seed may count
        seeds = [seed if env in rollout.firsts else 1 for env, seed in enumerate(seeds)]
    presence = _Presence(rollout)
    presence.see(rollout.reset(seeds=seeds), set(rollout.envs))
    for _ in range(context.steps):
        if rollout.mode == "disabled" and rollout.over:
            if not context.passed("reset_mask") and len(rollout.over) < rollout.size:
                break
            over = set(rollout.over)
            presence.see(rollout.reset(over), over)
        resets = set(rollout.over)
        presence.see(rollout.step(), resets, stepped=set(rollout.envs) - resets)
    unseen = "" if presence.any_absent else "though no agent was ever absent"
    return context.compare(rollout, "with other seeds for all but each env's first slot") or unseen


class _Presence:
    """It owns what each slot's infos have said of its agent in the present episode."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout, self._layout = rollout, rollout.peer.observations
        self._blank = digests.digest(self._layout, blank(self._layout))
        self.any_absent = False
        self._acting = dict.fromkeys(rollout.envs, False)
        self._steps = dict.fromkeys(rollout.envs, 0)
        self._length = dict.fromkeys(rollout.envs, 0)
        self._ended: set[int] = set()

    def see(self, batch: Batch, resets: set[int], stepped: set[int] | None = None) -> None:
        for env in sorted(stepped or ()):
            self._see_step(env, batch)
        for env in sorted(resets | batch.finals.keys()):
            self._steps[env] = self._length[env] = 0
            self._ended.discard(env)
            shown = self._layout.row(batch.observations, env)
            self._acting[env] = self._is_alive(env, batch.infos.get(env), shown)

    def _see_step(self, env: int, batch: Batch) -> None:
        over = batch.terminated[env].any() or batch.truncated[env].any()
        shown = self._layout.row(batch.observations, env), batch.infos.get(env)
        observation, info = batch.finals.get(env, shown)
        alive = self._is_alive(env, info, blank(self._layout) if over else observation)
        if not alive and batch.rewards[env].any():
            raise Fault(f"slot {env} has a reward although it is not `alive`")
        if alive != self._acting[env] and (self._acting[env] or env in self._ended):
            what = "left without" if self._acting[env] else "came back after"
            raise Fault(f"the agent in slot {env} {what} an entry in `agent_ends`")
        self._steps[env] += self._acting[env]
        self._length[env] += 1
        self._acting[env] = alive
        said = [end.steps for end in self._rollout.result.agent_ends if end.env == env]
        if said or (over and env not in self._ended):
            self._acting[env] = False
            self._ended.add(env)
            if (said or [self._length[env]]) != [self._steps[env]]:
                raise Fault(
                    f"the agent in slot {env} took {self._steps[env]} of its env's "
                    f"{self._length[env]} steps, and `agent_ends` has {said or 'no entry'}"
                )

    def _is_alive(self, env: int, info: object, observation: object) -> bool:
        alive = info.get(ALIVE) if isinstance(info, dict) else None
        if not isinstance(alive, (bool, np.bool_)):
            raise Fault(f"slot {env}'s info has no bool `alive`")
        if not alive and digests.digest(self._layout, observation) != self._blank:
            raise Fault(f"slot {env} is not `alive`, yet its observation is not zeros")
        self.any_absent |= not alive
        return bool(alive)
