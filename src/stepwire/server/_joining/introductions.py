"""Reads what a client says of itself. The server and `stepwire check` both use this."""

from collections.abc import Callable, Collection
from functools import cache
from itertools import chain, starmap
from typing import Any

from stepwire import _compat
from stepwire._errors import IncompatibleClient, ProtocolError, TooLarge
from stepwire._links.base import host_of
from stepwire._options import Options
from stepwire._wire import auth, space_sizes
from stepwire._wire import messages as m
from stepwire._wire.agents import Agents, Spaces
from stepwire._wire.arrays import Buffer, decode
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wire.values import Codec
from stepwire._wording import printable
from stepwire.server._client_info import ClientInfo
from stepwire.server._dialects.native import NativeDialect
from stepwire.server._dialects.native_frames import FramesDialect
from stepwire.server._dialects.plugrl import PlugRLDialect
from stepwire.server._joining.run_spaces import RunSpaces


class TokenExchange:
    """The server's side of one native handshake. It owns both nonces."""

    def __init__(self) -> None:
        self.nonces = b""

    def challenge(self, hello: m.Hello) -> m.Challenge:
        if m.VERSION not in hello.versions:
            raise IncompatibleClient(f"this server speaks only version {m.VERSION} of the protocol")
        nonce = auth.nonce()
        self.nonces = hello.nonce + nonce
        return m.Challenge(m.VERSION, nonce)

    def proves(self, token: str | None, proof: bytes) -> bool:
        return auth.accepts(token, b"client", self.nonces, proof)

    def check(self, token: str | None, proof: bytes) -> None:
        if not self.proves(token, proof):
            raise IncompatibleClient(
                "its token is missing or wrong. Give it the trainer's STEPWIRE_TOKEN"
            )
        if proof and not token:  # it would take its slots, distrust us, and leave
            raise IncompatibleClient(
                "it has a token and the trainer has none. Give both the same, or neither"
            )

    def proves_child(self, secret: str | None, join: m.Join) -> bool:
        return bool(secret) and self.proves(secret, join.child_proof)

    def proof(self, token: str | None) -> bytes:
        return auth.prove(token, b"server", self.nonces)


def read_join(
    join: m.Join,
    peer: str,
    options: Options,
    run_spaces: RunSpaces,
    granted: Collection[str],
    codec: Codec | None = None,
    check_sizes: Callable[[int, int], None] = lambda observation, action: None,
) -> ClientInfo:
    """`granted` is the features that its `welcome` will tell it to use.

    Before anything is built, `check_sizes` is told how many bytes its values have at the least.
    """
    codec = codec or Codec(options["max_depth"])
    size, most = join.num_envs, options["max_envs_per_client"]
    if not 1 <= size <= most:
        raise IncompatibleClient(
            f"it has {size} envs, and a client may have 1 to {most} (max_envs_per_client)"
        )

    @cache
    def build(description: bytes, root: str) -> Layout:
        return run_spaces.declared(description, root, size, codec)

    try:
        check_sizes(*_measure(join, options))
        observations = build(bytes(join.observation_space), "observation")
        actions = build(bytes(join.action_space), "action")
        agents = None
        if Feature.AGENTS in join.features:
            agents = Agents.read(join.agents, size, Spaces(observations, actions), codec, build)
        packed = decode(m.ANYTHING, join.metadata) if join.metadata else {}
        metadata = codec.unpack(packed)
    except TooLarge:
        raise IncompatibleClient(
            f"the spaces of its {size} envs are too large for one message. Raise the "
            f"server's max_message_bytes from {options['max_message_bytes']}, or give each "
            "client fewer envs"
        ) from None
    except ProtocolError as error:
        raise IncompatibleClient(str(error)) from None
    metadata = metadata if isinstance(metadata, dict) else {}
    # A chunk could run past the end of an env with agents, which has none left to step.
    barred = {Feature.SUMMED_CHUNK, *([Feature.CHUNK, Feature.NO_AUTORESET] if agents else [])}
    vector_mode = metadata.pop("vector_autoreset_mode", None)
    if vector_mode == "unnamed":  # older clients offer this mode, which nothing could prove
        barred.add(Feature.NEXT_STEP)
    checks: dict[str, Any] = {
        "codec": codec,
        "features": frozenset(join.features) - barred,
        "digested": Feature.DIGEST in granted,
        "verified": options["verify"],
        "vector_mode": vector_mode,
        "slots_per_env": len(agents or (None,)),
        "max_message_bytes": options["max_message_bytes"],
    }
    dialect = (
        FramesDialect(size, observations, actions, **checks)
        if Feature.COLUMNS in granted
        else NativeDialect(size, observations, **checks)
    )
    own_name = printable(join.name, 64)
    name = (own_name or peer) + f", process {join.pid}" * bool(join.pid)
    host = own_name or host_of(peer)
    client = ClientInfo(name, host, dialect, observations, actions, join, metadata, codec, agents)
    client.fixed_seeds = metadata.pop("vector_fixed_seeds", [])
    if type(client.fixed_seeds) is not list or not {*map(type, client.fixed_seeds)} <= {int}:
        raise IncompatibleClient("its metadata's vector_fixed_seeds is not a list of integers")
    return client


def _measure(join: m.Join, options: Options) -> tuple[int, int]:
    """Hold all its spaces against the limits. Returns the bytes of an observation and an action."""
    of_a_slot = (bytes(join.observation_space), "observation"), (bytes(join.action_space), "action")
    declared, holding_values = dict.fromkeys(of_a_slot), [bytes(join.metadata)]
    if Feature.AGENTS in join.features:
        declared |= dict.fromkeys(Agents.descriptions(join.agents))
        holding_values.append(bytes(join.agents))

    def measure(description: bytes, root: str) -> space_sizes.Size:
        limits = options["max_depth"], options["max_message_bytes"] // join.num_envs
        return space_sizes.measure(decode(m.ANYTHING, description), *limits)

    sizes = chain(starmap(measure, declared), *map(space_sizes.measure_values, holding_values))
    space_sizes.check_together(sizes, options["max_message_bytes"])
    observation, action = starmap(measure, of_a_slot)
    return observation.in_arrays, action.in_arrays


def platform_notices(join: m.Join) -> list[str]:
    """One sentence if the client runs on something else than the trainer, and otherwise none."""
    differences = [
        f"{name} {printable(join.runs_on[name], 64)} where the trainer has {ours}"
        for name, ours in _compat.runs_on().items()
        if join.runs_on.get(name, ours) != ours
    ]
    if not differences:
        return []
    return [
        f"has {', and '.join(differences)}. The same env can give other bytes there, so the run "
        "may differ from one in the trainer's process, and only a client like it may be able to "
        "replay its episodes"
    ]


def welcome(run: bytes, granted: Collection[str], options: Options, *proofs: bytes) -> bytes:
    limits = options["max_message_bytes"], options["max_depth"]
    return m.pack_message(m.Welcome(run, sorted(granted), *limits, *proofs))


def read_infer(infer: Buffer, peer: str, options: Options, run_spaces: RunSpaces) -> ClientInfo:
    """A PlugRL client's first message."""
    limits = options["max_depth"], options["max_envs_per_client"]
    dialect = PlugRLDialect(infer, run_spaces.selection, *limits, options["flat_actions"])
    dialect.check_horizon(options["action_horizon"])
    return ClientInfo(peer, host_of(peer), dialect, Layout(dialect.space, "observation"))
