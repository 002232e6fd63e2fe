"""What an env keeps across a reset: its generator, and the state of each of its layers."""

from collections import deque
from typing import Any

import numpy as np

from stepwire import _compat
from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.layers import has_agents, wrappers_of
from stepwire._client.saving.logbook import Logbook
from stepwire._client.saving.named_files import NamedFiles

# The attributes that outlive a reset, in layers that have no `state_dict`. Some matter only
# beneath EpisodicLifeEnv, whose reset after a lost life does not reach them.
_ATTRIBUTES = {
    "gymnasium.NormalizeObservation": ("obs_rms", "_update_running_mean"),
    "gymnasium.NormalizeReward": (
        "return_rms",
        "discounted_reward",
        "returns",
        "_update_running_mean",
    ),
    "gym.NormalizeObservation": ("obs_rms",),
    "gym.NormalizeReward": ("return_rms", "returns"),
    "gymnasium.TimeLimit": ("_elapsed_steps",),
    "gymnasium.RecordEpisodeStatistics": (
        "episode_count",
        "episode_returns",
        "episode_lengths",
        "return_queue",
        "length_queue",
        "time_queue",
    ),
    "stable_baselines3.EpisodicLifeEnv": ("lives", "was_real_done"),
    "stable_baselines3.MaxAndSkipEnv": ("_obs_buffer",),
    "stable_baselines3.StickyActionEnv": ("_sticky_action",),
    "stable_baselines3.Monitor": ("rewards", "needs_reset", "total_steps"),
    "pettingzoo.raw_env": ("zombie_spawn_interval",),  # of knights_archers_zombies
}
# Of these, only their own attributes are saved.
_OBJECTS = ("obs_rms", "return_rms", "zombie_spawn_interval")
_ALE = "ale_py.AtariEnv"
_REST = {"seed", "sequences", "global", "files"}


def saves_itself(layer: Any) -> bool:
    return all(hasattr(type(layer), each) for each in ("state_dict", "load_state_dict"))


class SavedState:
    """Saves and restores one env. It knows which of its layers have anything to save."""

    def __init__(self, env: Any, leads: bool = False) -> None:
        """It `leads` if it is its client's first env."""
        self._core = getattr(env, "unwrapped", env)
        self.logbook, self.files = Logbook(env, leads), NamedFiles(env)
        self._layers = []
        for layer in wrappers_of(env):
            names = class_names(layer)
            attributes = [each for name in names for each in _ATTRIBUTES.get(name, ())]
            own = saves_itself(layer)
            if attributes or own or _ALE in names or has_agents(layer):
                self._layers.append((layer, attributes, own, _ALE in names))

    def generator(self) -> Any:
        generator = getattr(self._core, "np_random", None)  # an env with agents need have none
        return generator.get_state() if isinstance(generator, np.random.RandomState) else generator

    def save(self) -> Any:
        generator, seeded = self.generator(), self._bit_generators().items()
        rest = {
            "seed": getattr(self._core, "__dict__", {}).get("_np_random_seed"),
            # `spawn` derives from these.
            "sequences": {name: getattr(bits.seed_seq, "state", None) for name, bits in seeded},
            "global": self.logbook.generators(),
            "files": self.files.sizes(),
        }
        return [generator, *(_save(*each) for each in self._layers), rest]

    def _bit_generators(self) -> dict[str, Any]:
        """Of the generators that are saved."""
        found: dict[str, Any] = {"np_random": getattr(self._core, "np_random", None)}
        for place, (layer, *_) in enumerate(self._layers):
            found |= {f"{place} {name}": each for name, each in _named_generators(layer).items()}
        return {
            n: each.bit_generator for n, each in found.items() if hasattr(each, "bit_generator")
        }

    def restore(self, saved: Any) -> None:
        """It is what `save` gave, or a generator alone."""
        generator, *layers = saved if isinstance(saved, list) else [saved]
        # The envs' checkpoint version 1 has only the layers.
        rest = layers.pop() if layers and layers[-1].keys() == _REST else None
        if layers and len(layers) != len(self._layers):
            raise ValueError("this env has other wrappers than the one whose state was saved")
        states = [(layer, state) for (layer, *_), state in zip(self._layers, layers, strict=False)]
        for layer, state in states:
            if not state.get("was_real_done", True):  # the next reset will step the game beneath
                layer.env.reset()
        for layer, state in states:
            _restore(layer, state)
        self._restore_generator(generator)
        if rest:
            self._restore_rest(rest)

    def _restore_rest(self, rest: dict[str, Any]) -> None:
        for name, bits in self._bit_generators().items():
            if sequence := rest["sequences"].get(name):
                _compat.set_seed_sequence(bits, np.random.SeedSequence(**sequence))
        if rest["seed"] is not None:
            self._core._np_random_seed = rest["seed"]
        self.logbook.restore_generators(rest["global"])
        self.files.compare(rest["files"])

    def _restore_generator(self, generator: Any) -> None:
        """In place where possible, since an env may have handed its generator to its parts."""
        ours: Any = getattr(self._core, "np_random", None)
        if generator is None:
            return
        if isinstance(generator, tuple):
            if not isinstance(ours, np.random.RandomState):  # the env makes one when it is seeded
                ours = self._core.np_random = np.random.RandomState()
            ours.set_state(generator)
        elif type(bits := getattr(ours, "bit_generator", ours)) is type(generator.bit_generator):
            bits.state = generator.bit_generator.state
        else:
            self._core.np_random = generator


def _save(layer: Any, attributes: list[str], own: bool, is_ale: bool) -> dict[str, Any]:
    present = vars(layer)
    state = {name: _plain(name, present[name]) for name in attributes if name in present}
    state |= _named_generators(layer)
    if is_ale:
        state["emulator"] = layer.clone_state(include_rng=True).serialize()
    if own:
        state["state_dict"] = layer.state_dict()
    return state


def _named_generators(layer: Any) -> dict[str, Any]:
    """PettingZoo has no rule for the name of a generator."""
    present = vars(layer) if has_agents(layer) else {}
    names = sorted(present.keys() - {"np_random"})
    return {name: present[name] for name in names if type(present[name]) is np.random.Generator}


def _plain(name: str, value: Any) -> Any:
    return vars(value) if name in _OBJECTS else list(value) if type(value) is deque else value


def _restore(layer: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name == "state_dict":
            layer.load_state_dict(value)
        elif name == "emulator":
            layer.restore_state(type(layer.clone_state())(value))
        elif name in _OBJECTS:
            vars(getattr(layer, name)).update(value)
        elif type(queue := vars(layer).get(name)) is deque:
            setattr(layer, name, deque(value, queue.maxlen))
        elif _alike_generators(vars(layer).get(name), value):
            # In place, since the env may have handed it to its parts.
            getattr(layer, name).bit_generator.state = value.bit_generator.state
        else:
            setattr(layer, name, value)


def _alike_generators(one: Any, other: Any) -> bool:
    both = isinstance(one, np.random.Generator) and isinstance(other, np.random.Generator)
    return both and type(one.bit_generator) is type(other.bit_generator)
