"""Teach a stock RLinf the env type at run time, as the patch does on disk."""

import os
import sys
from typing import Any

from stepwire.rlinf._ending import close_at_exit
from stepwire.rlinf._env import RLinfEnv
from stepwire.rlinf._plugrl import PlugRLEnv

_ENV_TYPES = {"plugrl": PlugRLEnv, "stepwire": RLinfEnv}


def register() -> None:
    """Make RLinf accept `env_type: stepwire` and `env_type: plugrl`.

    Call it in the training script before RLinf's `Cluster` is made. The workers then call it
    too, through RLINF_EXT_MODULE; if that names a module of your own, call this from its
    `register()`. Calling it twice, or on a patched RLinf, does no harm.
    """
    import rlinf.envs

    close_at_exit()
    types, stock = rlinf.envs.SupportedEnvType, rlinf.envs.get_env_cls
    missing = [value for value in _ENV_TYPES if value not in types._value2member_map_]
    if not missing:
        return
    if not os.environ.get("RLINF_EXT_MODULE"):
        os.environ["RLINF_EXT_MODULE"] = "stepwire.rlinf"

    # Many of RLinf's modules hold the enum already, so it is extended and not replaced.
    for value in missing:
        member = object.__new__(types)
        member._name_, member._value_ = value.upper(), value
        types._value2member_map_[value] = member

    def get_env_cls(env_type: Any, *args: Any, **kwargs: Any) -> Any:
        return _ENV_TYPES.get(types(env_type).value) or stock(env_type, *args, **kwargs)

    # The env worker has imported the function by name before this runs.
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("rlinf.")
            and getattr(module, "__dict__", {}).get("get_env_cls") is stock
        ):
            vars(module)["get_env_cls"] = get_env_cls
