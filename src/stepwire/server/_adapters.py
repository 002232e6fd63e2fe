"""What adapters need of a server beyond its public API. They use no private member themselves."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, TypeAlias

import msgspec

from stepwire import _compat
from stepwire._errors import BridgeError
from stepwire._launcher import Launcher
from stepwire._options import AdapterOptions, ServerOptions
from stepwire._records.position import LogPosition
from stepwire._wire.agents import Agents
from stepwire._wire.features import Feature
from stepwire.launch import Local
from stepwire.server._batch import InfoColumns, raw_infos
from stepwire.server._bridge import BridgeServer
from stepwire.server._checkpoint import Unsettled, check_version
from stepwire.server._event_loop import WaitTimeout
from stepwire.server._interrupts import interruptible_call, interruptible_step
from stepwire.server._stepping.arguments import check_mask, check_slots, pack_seeds
from stepwire.server._stepping.episodes import EpisodeCounts
from stepwire.server._stepping.requirements import require_of
from stepwire.server._stepping.verify import Outcomes

__all__ = [
    "AdapterOptions",
    "Factories",
    "InfoColumns",
    "ServerOptions",
    "Unsettled",
    "WaitTimeout",
    "abandon",
    "check_handed",
    "check_mask",
    "check_slots",
    "check_version",
    "client_slots",
    "closed_on_failure",
    "default_mode",
    "finish_episodes",
    "has_factories",
    "interruptible_call",
    "interruptible_step",
    "is_abandoned",
    "is_behind",
    "is_verifying",
    "limit_concurrency",
    "open_one_env",
    "open_server",
    "pack_seeds",
    "raw_infos",
    "require_chunks",
    "restore_log",
    "save_log",
    "send_call",
    "send_reset",
    "terminate",
    "time_limit",
    "unpadded",
    "varied_spaces",
]


Factories: TypeAlias = Sequence[Callable[[], Any]]

# AsyncVectorEnv's arguments for how its workers end and pass observations.
_WITHOUT_EFFECT = {"daemon", "shared_memory", "copy"}


def has_factories(server: object, options: Mapping[str, Any]) -> bool:
    """Whether an adapter was called as a stock vector env is."""
    return isinstance(options.get("env_fns", server), (list, tuple, Iterator))


def open_server(
    server: BridgeServer | int | Factories | None, options: Mapping[str, Any], mode: str | None
) -> BridgeServer:
    """An adapter's server, given or made, once its clients are there and can serve `mode`.

    None stands for the `default_mode`.
    """
    opened = _open(server, options, mode)
    agents = opened._seats()[0].client.agents
    if agents and not agents.alike:
        with closed_on_failure(opened, server):
            raise BridgeError(
                f"The agents ({agents}) differ in their spaces, and a vector env has one for all "
                "slots. Make them alike with SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0, or use stepwire.pettingzoo.BridgeParallelEnv."
            )
    return opened


def open_one_env(
    server: BridgeServer | None, options: Mapping[str, Any]
) -> tuple[BridgeServer, Agents]:
    """The same for one env with agents, which takes as many slots as it turns out to need."""
    sized = (
        options
        if isinstance(server, BridgeServer)
        else {"num_envs": 1, "count_whole_envs": True, **options}
    )
    opened = _open(server, sized, "disabled")
    agents = opened._seats()[0].client.agents
    with closed_on_failure(opened, server):
        if not agents:
            raise BridgeError("The client's env has no agents. For that, use gym.BridgeEnv.")
        if len(agents) != opened.num_envs:
            raise ValueError("BridgeParallelEnv is one env; for several, use BridgeVectorEnv")
    return opened, agents


def unpadded(server: BridgeServer) -> tuple[dict[int, tuple[bool, bool]], dict[str, Any]]:
    """What the last batch of one env's agents does not show.

    That is the flags of those that ended in it, by slot, and its dicts' entries for anyone else.
    """
    reply = server._seats()[0].last
    assert reply
    flags = {end.env: (end.terminated, end.truncated) for end in reply.agent_ends}
    return flags, dict(reply.others).get(0, {})


def _open(
    server: BridgeServer | int | Factories | None, options: Mapping[str, Any], mode: str | None
) -> BridgeServer:
    if isinstance(server, BridgeServer):
        if options:
            raise TypeError(f"Give a BridgeServer or its options, not both: {', '.join(options)}.")
        _require_mode(server, mode)
        return server
    chosen = dict(options)
    source: Any = chosen.pop("env_fns", server)
    start_method = chosen.pop("start_method", chosen.pop("context", None))
    if has_factories(server, options):
        if "launcher" in chosen:
            raise TypeError("Give a list of factories or a launcher, not both.")
        chosen = {name: chosen[name] for name in chosen.keys() - _WITHOUT_EFFECT}
        chosen["launcher"] = Local(list(source), start_method=start_method)
    elif start_method is not None:
        raise TypeError("A start method is for a list of factories. Otherwise, give it to Local.")
    elif isinstance(source, (str, Launcher)) or callable(source):
        raise TypeError(
            "To have the bridge start envs, pass a list of factories, or "
            "launcher=stepwire.launch.Local(...)."
        )
    elif source is not None:
        return _made(BridgeServer(source, **chosen), mode)
    return _made(BridgeServer(**chosen), mode)


def _made(made: BridgeServer, mode: str | None) -> BridgeServer:
    with closed_on_failure(made, None):
        made._guard(_require_mode, made, mode)
    return made


def _require_mode(server: BridgeServer, mode: str | None) -> None:
    with server._lock:
        server.wait()
        server._requests.check_mode(mode or default_mode(server))


def default_mode(server: BridgeServer) -> str:
    """Gymnasium's autoreset mode, unless some clients can only reset in the same step."""
    usable = server.supports(_compat.STOCK_MODE)
    return _compat.STOCK_MODE if usable or not server.supports("same_step") else "same_step"


@contextlib.contextmanager
def closed_on_failure(opened: BridgeServer, given: object) -> Iterator[None]:
    """For the rest of an adapter's constructor: nobody else can close a server that it made."""
    try:
        yield
    except BaseException:
        if opened is not given:
            opened.close()
        raise


def require_chunks(server: BridgeServer, why: str, tells_success: bool) -> None:
    """Raise Unsupported unless every client can run a chunk of several actions."""
    others = [seat for seat in server._seats() if Feature.SUMMED_CHUNK not in seat.client.features]
    require_of(others, Feature.CHUNK, why)
    if tells_success and not server.supports(Feature.CHUNK):  # so no chunk can be run in parts
        require_of(others, Feature.SUB_STEPS, f"{why}, and PlugRL clients take part")


def client_slots(server: BridgeServer) -> list[range]:
    return [seat.slots for seat in server._seats()]


def send_reset(server: BridgeServer, seeds: Any, options: Any, mask: Any = None) -> None:
    """Start a reset, for `recv` to finish. What is in flight is received first."""
    with server._lock:
        if (server._core.pending or server._core.in_flight) and not is_abandoned(server):
            server.recv()
        server._send_reset(seeds, options, mask)


def send_call(
    server: BridgeServer, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], list[Any]]:
    """Start a call of Gymnasium's kind in all slots. Returns the function that waits for it."""
    with server._lock:
        call = server._send_call("get_or_call", name, args, kwargs, None)

    def receive() -> list[Any]:
        with server._lock:
            server._guard(server._core.check_health)
            return server._receive_call(call)

    return receive


@contextlib.contextmanager
def time_limit(server: BridgeServer, seconds: float) -> Iterator[None]:
    """Once so long has passed in the block, a wait for answers raises WaitTimeout."""
    with server._lock:
        try:
            server._loop.limit = seconds, monotonic()
            yield
        finally:
            server._loop.limit = None


def abandon(server: BridgeServer) -> None:
    """The trainer will not receive the step or reset that it has sent, so it must reset."""
    server._interrupts.abandoned = True


def is_abandoned(server: BridgeServer) -> bool:
    """Whether that has happened, also through Ctrl-C, since the last reset or call."""
    return server._interrupts.abandoned


def is_behind(server: BridgeServer) -> bool:
    """Whether a new request would first have to wait for one that the trainer has given up on."""
    return is_abandoned(server) or server._call is not None


def limit_concurrency(server: BridgeServer, clients: int) -> None:
    """At most so many clients work on a step or a reset at any moment."""
    server._clients.max_concurrency = clients


def terminate(server: BridgeServer) -> None:
    """`close`, but launched clients are ended at once."""
    server._close("the run is over", terminate=True)


def varied_spaces(server: BridgeServer) -> set[str]:
    """Those of "observation" and "action" in whose bounds the slots differ."""
    declaring = [seat.client for seat in server._seats() if seat.client.join]
    varied = {name for client in declaring if client.join for name in client.join.varied}
    for client in declaring:
        if not client.observations.equals(declaring[0].observations):
            varied.add("observation")
        if client.actions and not client.actions.equals(declaring[0].actions or client.actions):
            varied.add("action")
    return varied


def is_verifying(server: BridgeServer) -> bool:
    return server._options["verify"]


def save_log(server: BridgeServer) -> bytes | None:
    """For a run that is restored by repeating its steps, and not from a checkpoint."""
    counts, log = server._episodes.counts, server._episodes.log
    with server._lock:
        return msgspec.msgpack.encode((counts(), log.position())) if log else None


def restore_log(server: BridgeServer, saved: bytes | None) -> None:
    if saved and server._episodes.log:
        counts, position = msgspec.msgpack.decode(saved, type=tuple[EpisodeCounts, LogPosition])
        with server._lock:
            move_file = server._episodes.plan_log(position)
            server._episodes.restore(counts)
            move_file()


def check_handed(
    server: BridgeServer,
    observations: Any,
    finals: Mapping[int, Any],
    outcomes: Outcomes,
    folded: bool = False,
) -> None:
    """Under `verify`, compare what an adapter is about to hand over with what the envs gave.

    `outcomes` is the rewards and both flags, with None for any that the trainer does not see.
    With `folded`, termination hides truncation and rewards are float32, as in SB3.
    """
    if verifier := server._stepper.verifier:
        server._guard(verifier.check, observations, finals, outcomes, folded)


def finish_episodes(server: BridgeServer, slots: Sequence[int]) -> None:
    """These episodes have reached an adapter's own limit, so they count as finished."""
    with server._lock:
        server._episodes.finish(slots)
        server._guard(server._episodes.write)
