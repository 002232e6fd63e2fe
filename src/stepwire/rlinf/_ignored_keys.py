"""The keys that RLinf's own envs act on and the bridge does not, and the warning for each."""

import logging
from collections.abc import Mapping
from typing import Any

from gymnasium import Space

log = logging.getLogger("stepwire")

_REWARD = "Rewards are the client's own, so compute them in its env."
_START = "An episode's start is chosen by its seed: see seed and use_fixed_reset_state_ids."
_SIMULATOR = "The client makes its env, so set this where the client is started."
_OBSERVATION = "Choose observations with state_keys, image_key and the like."
_ACTION = "Actions reach the client as the model gives them, so convert them in its env."

# For each key: the values that ask for nothing more than the bridge does, and the advice.
_OFF: tuple[Any, ...] = (False, "", [], {})
_IGNORED: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_step_penalty": (_OFF, _REWARD),
    "use_custom_reward": (_OFF, _REWARD),
    "reward_mode": (("raw",), _REWARD),
    "reward_model": (_OFF, _REWARD),
    "success_reward_threshold": ((), _REWARD),
    "reward_scale": ((1,), "Use reward_coef."),
    "specific_reset_id": ((), _START),
    "seeds_path": (_OFF, _START),
    "init_params": (_OFF, _SIMULATOR),
    "gym_id": (_OFF, _SIMULATOR),
    "task_config": (_OFF, _SIMULATOR),
    "task_suite_name": (_OFF, _SIMULATOR),
    "task_name": (_OFF, _SIMULATOR),
    "task_names": (_OFF, _SIMULATOR),
    "task_id_filter": (_OFF, _SIMULATOR),
    "libero_variant": ((*_OFF, "standard"), _SIMULATOR),
    "perturbation_suffix": (_OFF, _SIMULATOR),
    "reset_gripper_open": (_OFF, _SIMULATOR),
    "task_prompt": (_OFF, "Use task_description."),
    "obs_mode": (_OFF, _OBSERVATION),
    "wrap_obs_mode": (_OFF, _OBSERVATION),
    "use_full_state": (_OFF, _OBSERVATION),
    "use_wrist_as_extra_view": (_OFF, _OBSERVATION),
    "center_crop": (_OFF, "Images arrive as the client sends them, so crop them in its env."),
    "action_clip": (_OFF, _ACTION),
    "action_space": (_OFF, _ACTION),  # RoboCasa's. A Gymnasium space there is the server's option.
}


def warn_of_ignored_keys(entries: Mapping[Any, Any]) -> None:
    for key, (harmless, advice) in _IGNORED.items():
        try:
            value = entries.get(key)
            asks = not isinstance(value, Space) and value not in (None, *harmless)
        except ValueError:  # an OmegaConf interpolation that does not resolve in this process
            asks = True
        if asks:
            log.warning("The env's config sets RLinf's %r, which stepwire ignores. %s", key, advice)
