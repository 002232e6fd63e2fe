"""What `model.save` leaves out or changes: attributes, in their own types, and the wrappers."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.save_util import recursive_getattr

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import _logger, _pickles, _wrappers

SHADOWED = "learn", "_setup_learn", "_excluded_save_params", "dump_logs", "_dump_logs"
_OF_THE_PROCESS = "device", "_logger", "_custom_logger"
_OF_THE_BRIDGE = "reset_infos", "action_space", "_seeds", "_options"
_ADVICE = (
    "If a VecEnv wrapper holds that, give the wrapper the methods state_dict() and "
    "load_state_dict(state). If the model does, keep it in a callback that has those methods."
)


class Parts:
    """The model and those of its parts that `load` and the script make again, by their names."""

    def __init__(self, model: BaseAlgorithm) -> None:
        bridge, wrappers = _wrappers.unwrap(model.env)
        found: dict[Hashable, Any] = {("model",): model, ("server",): bridge.server}
        found.update({("env", at): env for at, env in enumerate([bridge, *wrappers])})
        states, variables = model._get_torch_save_params()
        for name in *states, *variables, "rollout_buffer", "replay_buffer", "action_space":
            found["attribute", name] = part = recursive_getattr(model, name, None)
            if isinstance(part, torch.nn.Module):
                named = *part.named_modules(), *part.named_parameters(), *part.named_buffers()
                found.update({("attribute", name, inner): each for inner, each in named})
            elif isinstance(part, torch.optim.Optimizer):
                found.update({("group", name, at): g for at, g in enumerate(part.param_groups)})
        if logger := vars(model).get("_logger"):
            found["logger",] = logger
            for key, output in _logger.outputs(logger).items():
                found[("output", *key)] = output
                found[("its file", *key)] = getattr(output, "writer", getattr(output, "file", None))
        self.by_name = {name: part for name, part in found.items() if part is not None}
        self.by_id = {id(part): name for name, part in self.by_name.items()}
        tensors = [item for item in self.by_name.items() if isinstance(item[1], torch.Tensor)]
        self._by_memory = {_memory(part): name for name, part in tensors if part.numel()}

    def name_of(self, value: object) -> Hashable | None:
        if (name := self.by_id.get(id(value))) is None and isinstance(value, torch.Tensor):
            # DQN and SAC keep their batch norm's statistics as other tensors of the same memory.
            name = self._by_memory.get(_memory(value))
            return name and ("detached", name)
        return name

    def find(self, name: Any) -> Any:
        if name[0] == "detached":
            return self.find(name[1]).detach()
        if name not in self.by_name:
            raise BridgeError(
                f"The checkpoint refers to a part of the model or its logger that this run lacks: "
                f"{printable(name)}. Make them as they were made then."
            )
        return self.by_name[name]


def _memory(tensor: torch.Tensor) -> Hashable:
    return None if tensor.is_sparse else (tensor.data_ptr(), tensor.shape, tensor.stride())


def save(model: BaseAlgorithm, parts: Parts) -> tuple[bytes, _pickles.Numbers]:
    bridge, wrappers = _wrappers.unwrap(model.env)
    attributes = {
        name: value
        for name, value in vars(model).items()
        if name not in _OF_THE_PROCESS and not (name in SHADOWED and _is_shadow(value))
    }
    for name in attributes.keys() & model._excluded_save_params():
        try:
            _pickles.digest(attributes[name], parts.name_of)
        except Exception:  # the algorithm has said that it makes this again by itself
            del attributes[name]
    state: dict[str, Any] = {
        "attributes": attributes,
        "bridge": {name: getattr(bridge, name) for name in _OF_THE_BRIDGE},
        "wrappers": [_wrappers.save(wrapper) for wrapper in wrappers],
        "settings": {name: _settings(part) for name, part in parts.by_name.items()},
    }
    named = {f"{type(model).__name__}.{name}": value for name, value in attributes.items()}
    for wrapper, saved in zip(wrappers, state["wrappers"], strict=True):
        members = {"state_dict()": saved["state"]} if saved["has_methods"] else saved["state"]
        named.update({f"{type(wrapper).__name__}.{key}": each for key, each in members.items()})
    return _pickles.dump_parts(state, named, parts.name_of, _ADVICE, _pickles.Pickler)


def _is_shadow(method: object) -> bool:
    return str(getattr(method, "__module__", "")).startswith(__package__)


def _settings(part: object) -> dict[str, Any]:
    """What a callback may change that is in no `state_dict`, such as a dropout's rate."""
    if isinstance(part, torch.nn.Parameter):
        return {"requires_grad": part.requires_grad}
    found = vars(part) if isinstance(part, (torch.nn.Module, RolloutBuffer)) else {}
    return {name: each for name, each in found.items() if isinstance(each, (int, float, np.number))}


def restore(model: BaseAlgorithm, parts: Parts, state: dict[str, Any]) -> None:
    bridge, wrappers = _wrappers.unwrap(model.env)
    vars(bridge).update(state["bridge"])
    for wrapper, saved in zip(wrappers, state["wrappers"], strict=True):
        _wrappers.restore(wrapper, saved)
    vars(model).update(state["attributes"])
    for name, settings in state["settings"].items():
        for key, value in settings.items():
            setattr(parts.find(name), key, value)


def begin_new_episodes(model: BaseAlgorithm) -> None:
    """The saved episodes count as truncated. An LSTM forgets them by `_last_episode_starts`."""
    assert model.env is not None
    model._last_obs = model.env.reset()  # type: ignore[assignment]
    model._last_episode_starts = np.ones(model.env.num_envs, bool)
    if normalising := model.get_vec_normalize_env():
        model._last_original_obs = normalising.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()
    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")
            buffer.truncate_last_trajectory()
    elif buffer is not None and buffer.size():
        last = buffer.pos - 1
        cut = last, buffer.dones[last] == 0
        if buffer.handle_timeout_termination:
            buffer.dones[cut] = buffer.timeouts[cut] = True
        elif buffer.optimize_memory_usage or getattr(buffer, "n_steps", 1) > 1:
            buffer.dones[cut] = True  # since these would read on into the new episode
