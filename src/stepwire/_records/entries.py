"""An entry of a journal: one request, and what is needed to repeat it and compare."""

from typing import Any, NamedTuple

import msgspec

from stepwire._wire import digests
from stepwire._wire import messages as m

_replace = msgspec.structs.replace


class Entry(msgspec.Struct, omit_defaults=True):
    """Checkpoints hold these, so a field may be added with a default, but none may change."""

    step: int
    request: m.Reset | m.Step | m.Chunk | m.Call | m.Rebuild
    digests: bytes = b""  # none if the envs' results are not known
    # By env, from before the reset or call.
    saved_states: list[tuple[int, Any]] = msgspec.field(default_factory=list, name="generators")
    fails: bool = False
    replaceable: bool = False  # a set that only stores a value, so a later one makes it needless
    fingerprints: list[m.Fingerprint] = []  # of the envs that were reset, just afterwards
    read: bool = False  # a call that is meant to change nothing, and may have all the same

    def envs(self, size: int) -> list[int]:
        """Those that it did something to."""
        if not isinstance(self.request, m.Advance):
            return self.request.envs
        ops = self.request.ops
        return [env for env in range(size) if ops is None or ops[env] != m.SKIP]


def part(entry: Entry, positions: list[int], size: int) -> Entry:
    """The entry for only some of its envs, which are given by their positions in `envs`."""
    request, every = entry.request, entry.envs(size)
    envs = [every[at] for at in positions]
    if isinstance(request, m.Call):
        args = [request.args[at] for at in positions] if request.op in m.SETS else request.args
        request = _replace(request, envs=envs, args=args)
    elif isinstance(request, m.Rebuild):
        seeds = [request.global_seeds[at] for at in positions] if request.global_seeds else []
        request = m.Rebuild(envs, seeds)
    else:
        request = only(request, envs, size)
    saved_states = [pair for pair in entry.saved_states if pair[0] in envs]
    fingerprints = [each for each in entry.fingerprints if each.env in envs]
    return _replace(entry, request=request, saved_states=saved_states, fingerprints=fingerprints)


def only(request: Any, envs: list[int], size: int) -> Any:
    """The reset, step or chunk with all other envs left untouched."""
    given = m.ops_of(request, size)
    ops = bytearray(size)
    for env in envs:
        ops[env] = given[env]
    return _replace(request, ops=bytes(ops))


def with_states(entry: Entry, size: int) -> m.Request:
    """The reset or call, which first restores what the envs had saved before it."""
    request = entry.request
    if not entry.saved_states or not isinstance(request, (m.Reset, m.Call)):
        return request
    states = dict(enumerate(request.saved_states or ())) | dict(reversed(entry.saved_states))
    return _replace(request, saved_states=[states.get(env) for env in range(size)])


class ScriptedRequest(NamedTuple):
    """One request of a script, the entry that it comes from, and the envs to compare with that."""

    request: m.Request
    entry: Entry
    compared: list[int]


def expected_records(entry: Entry) -> Any:
    return digests.read_records(entry.digests, m.length_of(entry.request))
