"""A `dm_env.Environment` as a Gymnasium env, by way of Shimmy."""

import importlib
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.old_gym import GymEnv
from stepwire._errors import BridgeError


def from_dm_env(env: Any) -> Any:
    try:
        shimmy = importlib.import_module("shimmy")
        conversions = importlib.import_module("shimmy.utils.dm_env")
    except ModuleNotFoundError as error:
        raise BridgeError(
            f"A dm_env is served through Shimmy, but: {error}. Run `pip install shimmy dm-env`."
        ) from None
    if any(name.startswith("dm_control.") for name in class_names(env)):
        return shimmy.DmControlCompatibilityV0(env, render_mode="rgb_array")
    return DmEnv(env, conversions)


class DmEnv(GymEnv):
    """For envs other than dm_control's, for which Shimmy has the conversions but no wrapper."""

    def __init__(self, env: Any, conversions: Any) -> None:
        self._conversions = conversions
        super().__init__(env, self._space(env.observation_spec()), self._space(env.action_spec()))

    def _space(self, spec: Any) -> Any:
        if isinstance(spec, Mapping):
            return spaces.Dict([(key, self._space(part)) for key, part in spec.items()])
        if isinstance(spec, (list, tuple)):
            return spaces.Tuple([self._space(part) for part in spec])
        try:
            return self._conversions.dm_spec2gym_space(spec)
        except (NotImplementedError, TypeError):
            raise BridgeError(
                f"Shimmy has no Gymnasium space for {spec!r}. Wrap the env so that its specs are "
                "an Array, a BoundedArray or a DiscreteArray of numbers, or nests of them."
            ) from None

    def _read_reset(self, result: Any) -> Any:
        observation, *_, info = self._read_step(result)
        return observation, info

    def step(self, action: Any) -> Any:
        return self._read_step(self.env.step(action))

    def _read_step(self, timestep: Any) -> Any:
        # Shimmy would make one array of a tuple of observations.
        _, *rest = self._conversions.dm_env_step2gym_step(timestep._replace(observation=0))
        return timestep.observation, *rest
