"""The rules about plain resets and steps."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from stepwire._check.context import CheckContext
from stepwire._check.rollout import Event, Rollout
from stepwire._check.verdicts import Fault, NotChecked, NotSupported
from stepwire._wire.agents import ALIVE
from stepwire._wire.layout import Leaf
from stepwire._wording import printable
from stepwire.server._batch import Batch

# Steps that follow the first episodes, to show what the resets did.
_AFTERWARDS = 4
_LOOK_EVERY = 8
_RESETS = 32


def first_run(context: CheckContext) -> None:
    """Step until every env has finished an episode. A Fault names the rule that was broken."""
    peer = context.harness.session()
    rollout = Rollout(peer, context.modes[0])
    peer.unknown_key = peer.native
    _inspect(rollout, rollout.reset(seeds=rollout.seeds()))
    stop_at = context.most_steps
    while context.steps < stop_at and (batch := rollout.go_on("reset_mask" in peer.features)):
        context.steps += 1
        context.first_step = context.first_step or batch
        _inspect(rollout, batch)
        if context.steps % _LOOK_EVERY == 0 and all(
            any(e.ends for e in each) for each in rollout.events
        ):
            # What looks wrong may be chance, which more episodes will show.
            stop_at = stop_at if _suspicion(rollout) else min(stop_at, context.steps + _AFTERWARDS)
    if suspicion := _suspicion(rollout):
        raise Fault(suspicion, "terminal observations")
    context.first = rollout


def _inspect(rollout: Rollout, batch: Batch) -> None:
    if not rollout.peer.native:
        return
    size = np.abs(batch.rewards)
    odd = np.isnan(size) | ((size > 0) & (size < np.finfo(float).tiny))
    if odd.any():
        reward = batch.rewards[odd][0]
        raise Fault(f"a reward reads as {reward}, as an integer's bytes would", "dtypes")
    layout = rollout.peer.observations
    rows = layout.rows(layout.split(batch.observations), rollout.size)
    shown = [(env, (seen, batch.infos.get(env, {}))) for env, seen in enumerate(rows)]
    for env, (seen, info) in [*shown, *batch.finals.items()]:
        if rollout.peer.client.agents and not info.get(ALIVE, True):
            continue  # it shows zeros, which its space need not hold
        for leaf, part in zip(layout.leaves, layout.split(seen), strict=True):
            if leaf.fixed and not _holds(leaf, leaf.conform(part)):
                what = printable(f"{leaf.name} is {part}, outside {leaf.space}", 300)
                raise Fault(f"env {env}'s {what}", "bounds")


def _holds(leaf: Leaf, array: Any) -> bool:
    space = leaf.space
    if isinstance(space, Box):
        return bool(((space.low <= array) & (array <= space.high)).all())
    return bool(space.contains(array[()]))


def _ends(rollout: Rollout) -> Iterator[tuple[Event, Event, Event]]:
    """Each episode's last two events, and the reset after them."""
    for events in rollout.events:
        for before, end, start in zip(events, events[1:], events[2:], strict=False):
            if end.ends:
                yield before, end, start


def _suspicion(rollout: Rollout) -> str:
    ends = list(_ends(rollout))
    if rollout.mode != "same_step" or not ends:
        return ""
    moves = [
        before.observation != after.observation
        for events in rollout.events
        for before, after in pairwise(events)
        if after.reward is not None and not after.ends
    ]
    opening = f"in all {len(ends)} episodes, the last observation was the same as"
    if any(moves) and all(end.observation == start.observation for _, end, start in ends):
        return f"{opening} the next episode's first"
    if moves and all(moves) and all(end.observation == it.observation for it, end, _ in ends):
        return f"{opening} the one before it, though every other step changed it"
    return ""


def terminal_observations(context: CheckContext) -> str:
    first = context.reference()
    if first.mode != "same_step":
        raise NotSupported("it does not list same_step, which SB3 and RLinf need")
    return f"{count_episodes(context)} episodes"


def count_episodes(context: CheckContext) -> int:
    count = sum(event.ends for events in context.reference().events for event in events)
    if not count:
        raise NotChecked(f"no episode ended in {context.steps} steps; raise --steps")
    return count


def reuse(context: CheckContext) -> None:
    if not context.reference().peer.reused:
        raise NotSupported


def seeding(context: CheckContext) -> str:
    if "seed" not in context.features:
        raise NotSupported("it seeds its own envs, so a trainer's seed is ignored")
    first = context.reference()
    rollout = context.rollout()
    for _ in range(context.steps):
        rollout.go_on("reset_mask" in context.features)
    rollout.compare(first, "in a new process")
    context.run(rollout.begin(), _LOOK_EVERY).compare(first, "seeded for a second time")

    def starts(seeds: list[Any] | None) -> tuple[int | None, ...]:
        rollout.reset(seeds=seeds)
        return tuple(events[-1].observation for events in rollout.events)

    seeded = {starts(rollout.seeds(offset)) for offset in range(_RESETS)}
    if len(seeded) == 1:
        return f"though {_RESETS} different seeds all gave the same first observation"
    # Only where starts are varied enough for these not to be chance.
    if len(seeded) > _RESETS // 2:
        if len(rollout.firsts) > 1 and all(len(set(row)) == 1 for row in seeded):
            raise Fault("its envs got different seeds, yet they always started alike")
        if len({starts(None) for _ in range(_RESETS)}) == 1:
            raise Fault("every reset without a seed gave the same first observations")
    return ""
