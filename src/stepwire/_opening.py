"""How every adapter gets its server: it is given one, or its options, or a list of factories."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from stepwire import _compat
from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.launch import Launcher, Local
from stepwire.server import BridgeServer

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
    opened = open_any(server, options, mode)
    if opened.agent_spaces and "agents" in opened.varied_spaces:
        agents = printable(", ".join(map(str, opened.agent_spaces)), 200)
        with closed_on_failure(opened, server):
            raise BridgeError(
                f"The agents ({agents}) differ in their spaces, and a vector env has one for all "
                "slots. Make them alike with SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0, or use stepwire.pettingzoo.BridgeParallelEnv."
            )
    return opened


def open_any(
    server: BridgeServer | int | Factories | None, options: Mapping[str, Any], mode: str | None
) -> BridgeServer:
    """The same, even if the agents of its envs differ in their spaces."""
    opened = _given_or_made(server, options)
    with closed_on_failure(opened, server):
        opened.require(mode or default_mode(opened))
    return opened


def _given_or_made(
    server: BridgeServer | int | Factories | None, options: Mapping[str, Any]
) -> BridgeServer:
    if isinstance(server, BridgeServer):
        if options:
            raise TypeError(f"Give a BridgeServer or its options, not both: {', '.join(options)}.")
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
        return BridgeServer(source, **chosen)
    return BridgeServer(**chosen)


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


def client_slots(server: BridgeServer) -> list[range]:
    clients = server.status()["clients"]
    return [range(each["first_slot"], each["first_slot"] + each["num_envs"]) for each in clients]
