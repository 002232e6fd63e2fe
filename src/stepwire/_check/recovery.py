"""The rules for the features that recovery needs: `replay`, `fingerprint` and `rebuild`."""

from typing import Any

from stepwire._check.context import CheckContext
from stepwire._check.feature_rules import FEW, NO_SUCH
from stepwire._check.rollout import Rollout
from stepwire._check.verdicts import Fault, NotChecked
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wording import printable
from stepwire.server._recovery.playing import differing


def replay(context: CheckContext) -> None:
    for needed in ("digest", "mask", "reset_mask"):
        if needed not in context.features:
            raise Fault(f"it does not list {needed}")
    if not context.passed("digest") or context.statuses["seeding"] == "failed":
        raise NotChecked("digest and seeding must work first")
    rollout = context.rollout(Feature.DIGEST, Feature.REPLAY)

    def saved_states(reset: list[int]) -> list[Any]:
        reported = dict(rollout.result.saved_states or ())
        if sorted(reported) != reset:
            raise Fault(f"it reset envs {reset}, and sent `generators` for {sorted(reported)}")
        return [reported.get(env) for env in rollout.envs]

    if rollout.mode == "same_step":
        for _ in range(context.steps):
            saved_states(sorted(rollout.step().finals))
    rollout.reset()
    states = saved_states(list(rollout.envs))
    script: list[tuple[m.Advance, bytes]] = [(m.Reset(saved_states=states), rollout.result.digests)]
    for _ in range(FEW):
        if not rollout.over:
            rollout.step()
            script.append((rollout.request, rollout.result.digests))
    rollout.reset(seeds=rollout.seeds(1))
    for number, (request, recorded) in enumerate(script):
        request.seq, request.quiet = 0, True
        if rollout.ask(request).digests != recorded:
            where = f"step {number}" if number else "the reset"
            raise Fault(f"with its generators restored, an episode differed at {where}")


def fingerprint(context: CheckContext) -> str:
    if not context.passed("replay"):
        raise NotChecked("replay must work first")
    rollout = context.rollout(Feature.DIGEST, Feature.REPLAY, Feature.FINGERPRINT)

    def after_reset(**fields: Any) -> m.Fingerprint:
        rollout.reset(**fields)
        sent = rollout.result.fingerprints or []
        if (envs := [each.env for each in sent]) != list(rollout.envs):
            raise Fault(f"it reset every env, and sent `fingerprints` for {envs}")
        return sent[0]

    context.run(rollout, FEW)
    first = after_reset()
    saved = [state for _, state in rollout.result.saved_states or ()]
    context.run(rollout, FEW)
    again = after_reset(saved_states=saved)
    if first.unseen:
        return f"but it cannot see into its env: {printable(first.unseen, 200)}"
    if _mark(context, rollout) and after_reset(saved_states=saved).own == again.own:
        raise Fault("an env's fingerprint stayed the same after the env had got a new attribute")
    what = differing(first.own | first.shared, again.own | again.shared)
    return what and f"but a replay will take the whole history, since {what} after a restore"


def rebuild(context: CheckContext) -> str:
    rollout = context.run(context.rollout(), FEW)
    if rollout.peer.join.used is None:
        raise Fault("its `join` does not say whether its envs are `used`")
    is_marked, last = _mark(context, rollout), list(rollout.envs[-rollout.width :])
    for envs in (last, list(rollout.envs)):
        reply = rollout.peer.ask(m.Rebuild(envs))
        if isinstance(reply, m.Failure):
            raise Fault(f"it failed to make envs {envs} again: {printable(reply.message, 200)}")
        if is_marked:
            has: Any = rollout.peer.ask(m.Call("has", NO_SUCH, list(rollout.envs)))
            kept = [env for env, old in enumerate(getattr(has, "values", ())) if old]
            if kept != [env for env in rollout.envs if env not in envs]:
                raise Fault(f"after a `rebuild` of envs {envs}, the old ones were {kept}")
    anew = context.run(Rollout(rollout.peer, rollout.mode).begin())
    unmarked = "" if is_marked else "but without sets, new envs cannot be told from old ones"
    return context.compare(anew, "after a rebuild") or unmarked


def _mark(context: CheckContext, rollout: Rollout) -> bool:
    """Give every env an attribute with a value that it has not had, if the client allows that."""
    if not context.passed("call"):
        return False
    envs = list(rollout.envs)
    values = [f"mark {rollout.peer.seq}"] * len(envs)
    return not isinstance(rollout.peer.ask(m.Call("set", NO_SUCH, envs, values)), m.Failure)
