"""Observation normalization that works under every autoreset mode."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from stepwire import _compat
from stepwire._numbers import check_number


class NormalizeObservation(_compat.VectorWrapper):  # type: ignore[misc]
    """Scales Box observations to zero mean and unit variance, as float32, final ones included.

    Those in the infos, and those that a mask only repeats, do not move the statistics in `obs_rms`.
    Set `update_running_mean` to False to freeze them.
    """

    def __init__(self, env: Any, epsilon: float = 1e-8, clip: float | None = None) -> None:
        check_number("epsilon", epsilon, 0)
        check_number("clip", clip, 0, optional=True)
        super().__init__(env)
        self.metadata = env.metadata  # which Gymnasium 0.29's wrappers hide
        space = env.single_observation_space
        if not isinstance(space, spaces.Box):
            raise TypeError(f"NormalizeObservation needs a Box observation space, not {space}")
        self.epsilon, self.clip = epsilon, np.inf if clip is None else clip
        self.obs_rms = _compat.running_mean_std(space.shape)
        self.update_running_mean = True
        self.single_observation_space = spaces.Box(-self.clip, self.clip, space.shape, np.float32)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        mask = options.get("reset_mask") if isinstance(options, dict) else None
        observations, infos = self.env.reset(seed=seed, options=options)
        self._update(observations, mask)
        return self._normalize(observations), infos

    def step(self, actions: Any, mask: Any = None) -> tuple[Any, ...]:
        result = self.env.step(actions) if mask is None else self.env.step(actions, mask=mask)
        observations, *outcomes, infos = result
        self._update(observations, mask)
        finals = infos.get(_compat.FINAL_OBS, ())
        for slot, final in enumerate(finals):
            if final is not None:
                finals[slot] = self._normalize(final)
        return self._normalize(observations), *outcomes, infos

    def _update(self, observations: Any, mask: Any) -> None:
        fresh = observations if mask is None else observations[mask]
        if self.update_running_mean and len(fresh):
            self.obs_rms.update(fresh.astype(np.float64))

    def _normalize(self, observations: Any) -> Any:
        scaled = (observations - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + self.epsilon)
        return np.clip(scaled, -self.clip, self.clip).astype(np.float32)
