"""Refuses what a client cannot do, and says why."""

from collections.abc import Sequence

from stepwire._errors import Unsupported
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._state import Seat

_PURPOSES = {
    "same_step": "reset an env in the step that ends its episode (autoreset SAME_STEP)",
    "next_step": "reset an env in the step after its episode ends (autoreset NEXT_STEP)",
    "disabled": "leave resets to the trainer (autoreset DISABLED)",
    "no_autoreset": "go on stepping an env after its episode has ended",
    "mask": "step only some of its envs",
    "reset_mask": "reset only some of its envs",
    "chunk": "run a chunk of actions and be told when to reset",
    "seed": "take a seed or reset options",
    "call": "answer calls and attribute requests, rendering included",
    "digest": "digest its steps, which verify and on_client_lost='replay' need",
    "any_dtype": "take actions in the trainer's dtype, which verify needs",
    "replay": "be replayed; on_client_lost='truncate' works with any client",
}


def require(
    clients: Clients, feature: str, seats: Sequence[Seat[ClientInfo]] | None = None, why: str = ""
) -> None:
    """Of all clients, unless `seats` names some."""
    for seat in clients.core.seats if seats is None else seats:
        if feature not in seat.client.features:
            raise _refusal(seat.client, feature, why)
    if seats is None:
        clients.required.add(feature)  # of those who join later too


def require_for_options(clients: Clients) -> None:
    needed = ["digest", "any_dtype"] if clients.options.verify else []
    if clients.options.on_client_lost == "replay":
        needed += ["replay", "digest", "mask", "reset_mask"]
    for feature in needed:
        require(clients, feature)


def _refusal(client: ClientInfo, feature: str, why: str) -> Unsupported:
    if not client.native:
        cause = "A PlugRL client drives and resets its own envs; `stepwire client` can do this."
    elif mode := client.metadata.get("vector_autoreset_mode"):
        cause = (
            f"It serves a VectorEnv whose autoreset mode is {str(mode)[:20].upper()!r}. "
            "Have its factory make single envs, or a VectorEnv with another mode."
        )
    else:
        cause = f"It does not list the feature '{feature}'."
    purpose = _PURPOSES.get(feature, feature)
    opening = f"{why}, but client" if why else "Client"
    return Unsupported(f"{opening} {client} cannot {purpose}. {cause}")
