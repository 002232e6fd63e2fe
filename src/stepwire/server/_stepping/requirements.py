"""Refuses what a client cannot do, and says why."""

from collections.abc import Iterable

from stepwire._errors import Unsupported
from stepwire._options import Options
from stepwire._wire.features import Feature
from stepwire.server._state import Core, Seat

_PURPOSES: dict[str, str] = {
    Feature.SAME_STEP: "reset an env in the step that ends its episode (autoreset SAME_STEP)",
    Feature.NEXT_STEP: "reset an env in the step after its episode ends (autoreset NEXT_STEP)",
    Feature.DISABLED: "leave resets to the trainer (autoreset DISABLED)",
    Feature.NO_AUTORESET: "go on stepping an env after its episode has ended",
    Feature.MASK: "step only some of its envs",
    Feature.RESET_MASK: "reset only some of its envs",
    Feature.CHUNK: "run a chunk of actions and be told when to reset",
    Feature.SUB_STEPS: "tell of each sub-step of a chunk",
    Feature.SEED: "take a seed or reset options",
    Feature.KEYWORDS: "pass other keywords than seed and options to an env's reset",
    Feature.CALL: "answer calls and attribute requests, rendering included",
    Feature.REBUILD: "close an env and make it again",
    Feature.DIGEST: "digest its steps, which verify and on_client_lost='replay' need",
    Feature.ANY_DTYPE: "take actions in the trainer's dtype, which verify needs",
    Feature.REPLAY: "be replayed, as checkpoints and on_client_lost='replay' need; "
    "on_client_lost='truncate' works with any client",
    Feature.CONTAIN_ERRORS: "go on with its other envs when one raises (on_env_error)",
}


def require_of(seats: Iterable[Seat], feature: str, why: str = "") -> None:
    for seat in seats:
        if feature not in seat.client.features:
            opening = f"{why}, but client" if why else "Client"
            cause = seat.client.dialect.explain_lack(feature)
            raise Unsupported(f"{opening} {seat} cannot {_PURPOSES.get(feature, feature)}. {cause}")


def require_of_all(core: Core, feature: str, why: str = "") -> None:
    """Of those who join later too."""
    require_of(core.seats, feature, why)
    core.require(feature)


def require(core: Core, options: Options, feature: str, why: str = "") -> None:
    """`require_of_all`, with what else the feature takes under these options."""
    if feature == Feature.NEXT_STEP and options["on_client_lost"] == "truncate":
        require_of_all(core, Feature.MASK, "Truncating under NEXT_STEP needs masks")
    require_of_all(core, feature, why)


def require_for_options(core: Core, options: Options) -> None:
    if options["recording"] is not None:
        for each in (Feature.SEED, Feature.DIGEST, Feature.ANY_DTYPE):
            require_of_all(core, each, "A recording needs envs that can be seeded and checked")
    needed = [Feature.DIGEST, Feature.ANY_DTYPE] if options["verify"] else []
    if options["on_env_error"] == "truncate":
        needed.append(Feature.CONTAIN_ERRORS)
    if options["records_steps"]:
        needed += [Feature.REPLAY, Feature.DIGEST, Feature.MASK, Feature.RESET_MASK]
    for feature in needed:
        require_of_all(core, feature)
