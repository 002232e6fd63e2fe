"""Reads RLinf's `env.train` or `env.eval`, and makes the server's options of it."""

import difflib
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwire._errors import AddressInUse, OptionError
from stepwire._links.address import Address
from stepwire._numbers import check_number
from stepwire._options import DEFAULTS as SERVER_DEFAULTS
from stepwire._options import parse_options
from stepwire.launch import Local, Remote
from stepwire.rlinf._ignored_keys import warn_of_ignored_keys
from stepwire.rlinf._observations import PARTS

log = logging.getLogger("stepwire")

VIDEO = "video_cfg.save_video"
_EVAL_PORT = 8900
_TEXT = "text"  # the name among state_keys of a PlugRL client's text
_SWITCHES = {
    "auto_reset": True,
    "ignore_terminations": False,
    "use_fixed_reset_state_ids": False,
    "use_ordered_reset_state_ids": False,
    "use_rel_reward": False,
    "skip_intermediate_obs_in_chunk": False,
    "is_eval": None,
}
_DEFAULTS: dict[str, Any] = {
    **_SWITCHES,
    "reward_coef": 1.0,
    "max_episode_steps": None,
    "group_size": 1,
    "seed": 0,
    "rollout_epoch": 1,
    # ManiSkill's and Meta-World's, Gymnasium-Robotics', and PlugRL's name for the same thing.
    "success_keys": ["success", "is_success", "is_step_success"],
    "action_dim": None,
    "action_low": None,
    "action_high": None,
    "task_description": "",
    "launch": None,
}


class Config:
    """One instance's view of the config. `cfg` is a mapping, or has the keys as attributes."""

    clips = True  # whether actions are clipped to `bounds`
    # The states that are read, if a PlugRL client sends them, when only `image_key` is set.
    states_beside_image: tuple[str, ...] = ()

    def __init__(self, cfg: Any, num_envs: int, offset: int, instances: int) -> None:
        check_number("num_envs", num_envs, 1, whole=True)
        check_number("seed_offset", offset, 0, whole=True)
        self.num_envs, self.offset, self.instances = num_envs, offset, instances
        self._given = given = _read(cfg)
        own = {**_DEFAULTS, **given}
        for key in _SWITCHES:
            if own[key] not in (None, False, True):
                raise ValueError(f"{key} must be true or false, not {own[key]!r}")
        for key in ("max_episode_steps", "group_size", "action_dim", "rollout_epoch"):
            check_number(key, own[key], 1, whole=True, optional=True)
        check_number("seed", own["seed"], 0, whole=True)
        coefficient = own["reward_coef"]
        if not isinstance(coefficient, Real) or not math.isfinite(coefficient):
            raise ValueError(f"reward_coef must be a finite number, not {coefficient!r}")
        if num_envs % own["group_size"]:
            raise ValueError(
                f"group_size ({own['group_size']}) must divide the {num_envs} envs of each rank "
                "and stage. Change it, or total_num_envs."
            )

        self.auto_reset = bool(own["auto_reset"])
        self.ignore_terminations = bool(own["ignore_terminations"])
        self.fixed_seeds = bool(own["use_fixed_reset_state_ids"])
        self.ordered_seeds = bool(own["use_ordered_reset_state_ids"])
        self.reward_coef, self.relative_rewards = float(coefficient), bool(own["use_rel_reward"])
        self.launches = "launch" in given or "launcher" in given
        self.max_episode_steps: int | None = own["max_episode_steps"]
        self.group_size: int = own["group_size"]
        self.seed: int = own["seed"]
        self.epochs: int = own["rollout_epoch"]
        self.success_keys = _names("success_keys", own["success_keys"])
        self.task = str(own["task_description"])
        self.bounds = own["action_low"], own["action_high"]
        self.keys = {key: _names(key, given[key]) for key in PARTS.values() if key in given}

        # RLinf tells an env neither its role nor the model, but an OmegaConf node knows its tree.
        in_tree = hasattr(cfg, "_get_root")
        root, under_eval = (cfg._get_root(), cfg._key() == "eval") if in_tree else ({}, False)
        # Many of RLinf's configs make both roles from one file, which says is_eval: false.
        self.is_eval = under_eval or bool(own["is_eval"])
        model = _model(root)
        self.action_dim: int | None = own["action_dim"] or model.get("action_dim")
        self.action_dim_key = "action_dim" if own["action_dim"] else "the model's action_dim"
        self.horizon: int = given.get("action_horizon", model.get("num_action_chunks") or 1)
        self.obs_dim = model.get("obs_dim") if model.get("model_type") == "mlp_policy" else None
        check_number("action_horizon", self.horizon, 1, whole=True)
        readers = {
            "data_collection.enabled": cfg,
            "algorithm.dagger.online_lerobot.enabled": None if under_eval else root,
            VIDEO: None if own["skip_intermediate_obs_in_chunk"] else cfg,
        }
        # The first key that has RLinf read every sub-step's observation, if any does.
        self.recorder = next((key for key, node in readers.items() if _select(node, key)), "")

    def server_options(self) -> dict[str, Any]:
        given = self._given
        options = {name: given[name] for name in SERVER_DEFAULTS if name in given}
        options.update(self._plugrl_keys(), num_envs=self.num_envs, action_horizon=self.horizon)
        if self.action_dim:
            box = spaces.Box(-np.inf, np.inf, (self.action_dim,), np.float32)
            options.setdefault("default_action_space", box)
        # One worker holds both training's and evaluation's envs.
        options.setdefault("take_over_address", False)
        if "launch" in given:
            options["launcher"] = _launcher(given["launch"])
        if self.is_eval and not options.keys() & {"listen", "port", "launcher"}:
            options["port"] = _EVAL_PORT

        # The server's own reading, defaults and variables included, moved to this instance.
        common = parse_options(**options)
        number = f"-{self.offset}" if self.instances > 1 or self.offset else ""
        options.update(host=None, port=None)
        options["listen"] = [str(self._moved(address, number)) for address in common["addresses"]]
        for name, file in (
            ("episode_log", common["episode_log"]),
            ("recording", common["recording"]),
        ):
            if file:
                path = Path(os.fspath(file))
                options[name] = path.with_stem(path.stem + "-eval" * self.is_eval + number)
        return options

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """The server's errors speak of its own options, which are not always the config's keys."""
        try:
            yield
        except AddressInUse as error:
            advice = "Each rank and stage takes port + its number; eval envs need other ports."
            error.args = (f"{error} {advice}",)
            raise
        except OptionError as error:
            if error.option == "action_space":
                advice = "Set action_dim in the env's config."
                error.args = (f"PlugRL clients declare no action space. {advice}",)
            elif error.option == "image_key":
                keys = ("image_key", "wrist_image_key", "extra_view_image_keys")
                key = next((k for k in keys if error.value in self.keys.get(k, ())), error.option)
                error.args = (str(error).replace(error.option, key, 1),)
            raise

    def _moved(self, address: Address, number: str) -> Address:
        if address.scheme == "shm":
            return replace(address, host=address.host + number)
        return replace(address, port=address.port and address.port + self.offset)

    def _plugrl_keys(self) -> dict[str, Any]:
        """What the server should take from PlugRL clients, each part under its own name."""
        images = [name for key, names in self.keys.items() if "image" in key for name in names]
        states = self.keys.get("state_keys", [] if images else ["obs"])
        if states == ["obs"] and not images and not self.keys.get("text_key"):
            return {"state_keys": states, "image_key": None}  # one array, as a native client has
        return {
            "state_keys": [*states, _TEXT],
            "optional_state_keys": self._implied_states(),
            "image_key": list(dict.fromkeys(images)),
        }

    def _implied_states(self) -> list[str]:
        if self.keys.keys() != {"image_key"} or not self.keys["image_key"]:
            return []
        return [name for name in self.states_beside_image if name not in self.keys["image_key"]]


def _read(cfg: Any) -> dict[str, Any]:
    """Only our keys, since another may hold an interpolation that does not resolve here."""
    known = [*_DEFAULTS, *PARTS.values(), *SERVER_DEFAULTS]
    entries = cfg if isinstance(cfg, Mapping) else {} if cfg is None else vars(cfg)
    warn_of_ignored_keys(entries)
    given = {}
    for key in entries:
        if key not in known:
            for meant in difflib.get_close_matches(str(key), known, 1, cutoff=0.9):
                log.warning("The env's config has the key %r. Did you mean %r?", key, meant)
        elif (value := entries[key]) is not None or key == "timeout":  # there, null is for ever
            given[key] = _plain(value)
    if not isinstance(given.get("action_space"), spaces.Space):
        given.pop("action_space", None)
    return given


def _select(node: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for key in path.split("."):
        node = node.get(key) if isinstance(node, Mapping) else getattr(node, key, None)
    return node


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, spaces.Space):
        return {key: _plain(value[key]) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes, spaces.Space)):
        return [_plain(item) for item in value]
    return value


def _names(key: str, value: Any) -> list[str]:
    """YAML makes a number of a name such as 0, which Atari's frames have."""
    names = value if isinstance(value, list) else [value]
    if not all(type(name) in (str, int) for name in names):
        raise ValueError(f"{key} must be a name or a list of names, not {value!r}")
    return [str(name) for name in names if name != ""]


def _model(root: Any) -> Any:
    """The part of the config that RLinf's env worker takes for the model's."""
    only_eval = _select(root, "runner.only_eval")
    return _select(root, "rollout.model" if only_eval else "actor.model") or {}


def _launcher(launch: Any) -> Local | Remote:
    arguments = launch if isinstance(launch, dict) else {"env": launch}
    if "hosts" in arguments and arguments.keys() <= {"hosts", "clients", "env_kwargs", "tls_ca"}:
        return Remote(**arguments)
    if "env" not in arguments or arguments.keys() - {"env", "clients", "env_kwargs"}:
        raise ValueError(
            "launch must be an env's name, or hold env or hosts and optionally clients and "
            f"env_kwargs, not {', '.join(map(str, arguments)) or 'nothing'}"
        )
    return Local(**arguments)
