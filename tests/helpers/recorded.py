"""Runs with a recording, and envs that keep their own account of what happened to them."""

import copy
import json
from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

from stepwire import BridgeServer
from stepwire._cli import main
from tests.helpers.faults import Walk
from tests.helpers.support import assert_same
from tests.helpers.threads import Threads


class Diary(gymnasium.Wrapper):
    """Adds each finished episode to a list, as a `Trajectory` should have it."""

    def __init__(self, env, episodes, films=False):
        super().__init__(env)
        self._episodes, self._films, self._open = episodes, films, None

    def _see(self, observation):
        self._open["observations"].append(copy.deepcopy(observation))
        if self._films:
            self._open["frames"].append(self.env.render())

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self._open = defaultdict(list)
        self._see(observation)
        return observation, info

    def step(self, action):
        taken = copy.deepcopy(action)
        result = observation, reward, terminated, truncated, _ = self.env.step(action)
        if self._open:
            self._see(observation)
            row = {"rewards": float(reward), "terminated": terminated, "truncated": truncated}
            for name, value in {"actions": taken, **row}.items():
                self._open[name].append(value)
            if terminated or truncated:
                self._episodes.append({name: _stack(rows) for name, rows in self._open.items()})
                self._open = None
        return result


def _stack(rows):
    if isinstance(rows[0], dict):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(map(_stack, zip(*rows, strict=True)))
    return tuple(rows) if isinstance(rows[0], str) else np.stack(rows)


def assert_lived(trajectories, diaries, count=None):
    """`diaries` has a list of episodes for each slot. By default all of them must be there."""
    trajectories = list(trajectories)
    assert len(trajectories) == (count or sum(map(len, diaries))) > 0
    for lived in trajectories:
        real = diaries[lived.episode.slot][lived.episode.number - 1]
        assert_same({name: getattr(lived, name) for name in real}, real)


def in_process(make, count, steps, seed=3, films=False):
    """The diaries of envs that get what `drive` gives them."""
    diaries = [[] for _ in range(count)]
    envs = [Diary(make(), diary, films) for diary in diaries]
    for slot, env in enumerate(envs):
        env.reset(seed=seed + slot)
    for step in range(1, steps + 1):
        for env, action in zip(envs, actions_at(step, envs[0].action_space, count), strict=True):
            if any(env.step(action)[2:4]):
                env.reset()
    return diaries


def actions_at(step, space, count):
    space = copy.deepcopy(space)
    space.seed(step)
    return [space.sample() for _ in range(count)]


def drive(server, steps, first=1):
    for step in range(first, first + steps):
        server.step(_stack(actions_at(step, server.action_space, server.num_envs)))


def bridge(path, make=Walk, clients=2, count=4, **options):
    return BridgeServer(count, launcher=Threads(make, clients), recording=path, **options)


def record(path, make=Walk, steps=30, seed=3, **options):
    with bridge(path, make, **options) as server:
        server.reset(seed)
        drive(server, steps)
    return path


def diff(a, b, capsys):
    """The step, the slot and what differs, or None. It must not depend on which comes first."""
    answers = []
    for pair in (a, b), (b, a):
        capsys.readouterr()
        status = main(["diff", *map(str, pair), "--json"])
        answer = json.loads(capsys.readouterr().out)
        assert list(answer) == ["same", "step", "slot", "what"]
        assert status == (0 if answer.pop("same") else 1)
        answers.append(tuple(answer.values()) if status else None)
    assert answers[0] == answers[1]
    return answers[0]


class Painter(gymnasium.Env):
    """It observes an image that it reuses, and its picture also shows how old it is."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = spaces.Discrete(5)

    def __init__(self, render_mode=None, channels=3, gain=1, draws=False):
        self.observation_space = spaces.Box(0, 255, (36, 36, channels), np.uint8)
        self.render_mode, self.gain, self.draws = render_mode, gain, draws
        self.image, self.resets = np.zeros(self.observation_space.shape, np.uint8), 0

    def _observe(self, action):
        self.image[:] = self.np_random.integers(200, size=self.image.shape) + self.gain * action
        return self.image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets, self.time = self.resets + 1, 0
        return self._observe(0), {}

    def step(self, action):
        self.time += 1
        return self._observe(action), float(action), self.np_random.random() < 0.2, False, {}

    def render(self):
        if self.draws:
            self.np_random.random()
        if self.render_mode != "rgb_array":
            return None
        levels = np.uint8([self.resets % 12 * 20, self.time % 12 * 20, self.image[0, 0, 0]])
        return np.repeat(levels, 16 * 16 * 3).reshape(48, 16, 3)


frame_stack = partial(Painter, channels=4)
