"""Tells which API an env has, and gives it Gymnasium's."""

from numbers import Integral
from typing import Any, Literal, get_args

import gymnasium

from stepwire import _compat
from stepwire._client.apis.deepmind import from_dm_env
from stepwire._client.apis.inspecting import attribute, class_names, takes
from stepwire._client.apis.layers import owner_of
from stepwire._client.apis.old_gym import GymEnv, to_gymnasium_space
from stepwire._client.apis.simulators import BatchedSimulator
from stepwire._client.apis.tensors import TensorEnv
from stepwire._client.apis.turn_based import TurnBasedEnv
from stepwire._errors import BridgeError
from stepwire._wire.layout import Layout

Api = Literal["gym", "dm_env", "batched"]


def adapt(
    env: Any,
    api: Api | None = None,
    *,
    autoreset_mode: Any = None,
    final_observations: bool = True,
    action_device: Any = None,
) -> Any:
    """`env` as a Gymnasium env, or as a Gymnasium vector env that takes and gives numpy arrays.

    A client does this to whatever its factory returns. Call it in the factory to say what cannot
    be recognised.

    api: "gym", "dm_env" or "batched".
    autoreset_mode: when a batched simulator resets an env whose episode has ended.
    final_observations: False if it reports none. The next episode's first then stands in, and
        its autoreset mode must be named.
    action_device: the torch device for actions, or "numpy". By default, a batched simulator
        whose observations are tensors gets tensors on its own device.
    """
    if api is not None and api not in get_args(Api):
        raise ValueError(f"api must be 'gym', 'dm_env' or 'batched', not {api!r}")
    mode = None if autoreset_mode is None else _compat.mode_name(autoreset_mode)
    has_options = mode or not final_observations or action_device is not None
    if isinstance(env, BatchedSimulator) and not has_options:
        return env
    if "tianshou.PettingZooEnv" in class_names(env):
        return TurnBasedEnv(env)
    api = api or _recognise(env)
    if api == "batched":
        return BatchedSimulator(env, mode, final_observations, action_device)
    if mode or not final_observations:
        raise ValueError(
            "autoreset_mode and final_observations are for batched simulators. "
            f"If this {type(env).__name__} is one, add api='batched'"
        )
    if api == "dm_env":
        env = from_dm_env(env)
    _check_is_env(env)
    if api == "gym" or (action_device is not None and not isinstance(env, gymnasium.Env)):
        env = GymEnv(env, env.observation_space, env.action_space)
    return env if action_device is None else TensorEnv(env, action_device)


def _recognise(env: Any) -> Api | None:
    """None for Gymnasium's own, and where it is not certain."""
    if isinstance(env, gymnasium.vector.VectorEnv) or _is_batched(env):
        return "batched"
    if "dm_env.Environment" in class_names(env):
        return "dm_env"
    spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if any({"gym.Env", "gym.Space"}.intersection(class_names(each)) for each in (env, *spaces)):
        return "gym"
    if not isinstance(env, gymnasium.Env) and takes(env, "reset", "seed") is False:
        return "gym"
    return None


def _is_batched(env: Any) -> bool:
    count = attribute(env, "num_envs")
    names = "observation_space", "action_space"
    singles = [attribute(env, f"single_{name}") for name in names]
    if not isinstance(count, Integral) or any(single is None for single in singles):
        return False
    if owner_of(env, "is_vector_env") is env and env.is_vector_env:
        return True
    # The outermost spaces decide, since a wrapper may make one plain env of a batch of one.
    return any(
        _shapes(getattr(env, name, None)) == [(count, *shape) for shape in _shapes(single)]
        for name, single in zip(names, singles, strict=True)
    )


def _shapes(space: Any) -> list[tuple[int, ...]]:
    return sorted(leaf.shape for leaf in Layout(to_gymnasium_space(space), "").leaves)


def _check_is_env(env: Any) -> None:
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        advice = f"It has no {' and no '.join(missing)}."
        if hasattr(env, "observation_spec"):
            advice += " If it has dm_env's API, return stepwire.adapt(env, api='dm_env')."
        raise BridgeError(
            f"The factory returned a {type(env).__name__}, not a Gymnasium env. {advice}"
        )
