"""An env of the old `gym`, of any version, as a Gymnasium env.

Shimmy's wrappers for gym do not serve here. They must be told the version, and they have an
`np_random` of their own, so a replay would restore a generator that the env never draws from.
"""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from stepwire._client.apis.inspecting import attribute, class_names, takes
from stepwire._client.apis.layers import Adapter
from stepwire._errors import BridgeError
from stepwire._wire.resets import PER_ENV, with_signature_of


def to_gymnasium_space(space: Any) -> Any:
    """The same space in Gymnasium's classes, with its dtypes and its order of keys."""
    names = class_names(space)
    if "gym.Box" in names:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "gym.Discrete" in names:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "gym.MultiDiscrete" in names:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "gym.MultiBinary" in names:
        return spaces.MultiBinary(space.n)
    if "gym.Text" in names:
        characters = getattr(space, "characters", None) or space.charset
        return spaces.Text(space.max_length, min_length=space.min_length, charset=characters)
    if "gym.Dict" in names:
        return spaces.Dict([(key, to_gymnasium_space(part)) for key, part in space.spaces.items()])
    if "gym.Tuple" in names:
        return spaces.Tuple([to_gymnasium_space(part) for part in space.spaces])
    if "gym.Sequence" in names:
        return spaces.Sequence(to_gymnasium_space(space.feature_space))
    if "gym.Graph" in names:
        return spaces.Graph(*map(to_gymnasium_space, (space.node_space, space.edge_space)))
    if "gym.Space" in names:
        raise BridgeError(
            f"The space {type(space).__name__} is of a class that Gymnasium does not have. Give "
            "the env one of gym's own spaces, or a subclass of gymnasium.Space."
        )
    return space


class GymEnv(Adapter, gymnasium.Env[Any, Any]):
    """Owns the way in which its env is seeded and drawn, which differs between gym's versions.

    `TimeLimit.truncated` is taken out of the info, and `return_info` is never passed. An env whose
    `render` takes a `mode`, and which lists `rgb_array`, gets that as its `render_mode`.
    """

    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        self.env, self._core = env, getattr(env, "unwrapped", env)
        self.observation_space = to_gymnasium_space(observation_space)
        self.action_space = to_gymnasium_space(action_space)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        modes = self.metadata.get("render_modes") or self.metadata.get("render.modes") or []
        self.metadata["render_modes"] = list(modes)
        self.render_mode = getattr(env, "render_mode", None)
        self._render_takes_mode = takes(self._core, "render", "mode")
        if self._render_takes_mode and "rgb_array" in modes:
            self.render_mode = self.render_mode or "rgb_array"
        if "gym.EnvSpec" in class_names(spec := getattr(env, "spec", None)):
            self.spec = _to_gymnasium_spec(spec)
        seeded = takes(env, "reset", "seed")
        self._has_seed_method = callable(attribute(env, "seed"))
        self._reset_takes_seed = not self._has_seed_method if seeded is None else seeded
        self._reset_takes_options = takes(env, "reset", "options") is not False
        # A reset that takes any keyword may pass it to one that does not, so it is given no None.
        self._reset_names = [key for key in PER_ENV if takes(env, "reset", key)]
        self._unused_generator = np.random.default_rng(0)

    @with_signature_of(gymnasium.Env.reset)
    def reset(self, **given: Any) -> Any:
        seed = given.get("seed")
        for key in PER_ENV:
            if given.get(key) is None and key not in self._reset_names:
                given.pop(key, None)
        if not self._reset_takes_options and given.pop("options", None):
            raise TypeError(
                f"The trainer has sent reset options, but {type(self._core).__name__} takes "
                "none. Give its reset an argument options, or send none."
            )
        if not self._reset_takes_seed:
            given.pop("seed", None)
            self._seed_apart(seed)
        return self._read_reset(self.env.reset(**given))

    def _seed_apart(self, seed: int | None) -> None:
        if seed is not None and self._has_seed_method:
            attribute(self.env, "seed")(seed)
        elif seed is not None:
            warnings.warn(
                f"A {type(self._core).__name__} takes no seed, so the trainer's is dropped. Seed "
                "it in its factory, or give it a method seed(seed).",
                stacklevel=1,
            )

    def _read_reset(self, result: Any) -> Any:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return result, {}
        # An observation of a Tuple space can look like that pair, which is nested once more.
        space, first = self.observation_space, result
        while isinstance(space, spaces.Tuple) and space.spaces:
            space, first = space[0], first[0]
        return result if isinstance(first, (tuple, list)) else (result, {})

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        four = isinstance(result, (tuple, list)) and len(result) == 4
        return convert_to_terminated_truncated_step_api(result) if four else result

    def render(self) -> Any:
        if self._render_takes_mode and self.render_mode:
            return self.env.render(mode=self.render_mode)
        return self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    @property
    def np_random(self) -> Any:
        """The env's own, so that a replay restores it."""
        own = getattr(self._core, "np_random", None)
        if isinstance(own, np.random.Generator):
            return np.random.Generator(own.bit_generator)  # gym's subclass cannot travel
        return own if isinstance(own, np.random.RandomState) else self._unused_generator

    @np_random.setter
    def np_random(self, generator: Any) -> None:
        self._core.np_random = generator


def _to_gymnasium_spec(spec: Any) -> Any:
    fields = "id", "reward_threshold", "nondeterministic", "max_episode_steps"
    return gymnasium.envs.registration.EnvSpec(**{name: getattr(spec, name) for name in fields})
