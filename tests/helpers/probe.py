"""tests/heavy/c/probe.c in Python, as the oracle for the C library."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Probe(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, side=4):
        self.side, self.generator, self.episodes = side, 0, 0
        arm = [("joints", spaces.Box(-np.inf, np.inf, (3,))), ("grip", spaces.Discrete(4))]
        self.observation_space = spaces.Dict(
            [
                ("arm", spaces.Dict(arm)),
                ("camera", spaces.Box(0, 255, (side, side, 3), np.uint8)),
                ("switches", spaces.MultiBinary(2)),
                ("dials", spaces.MultiDiscrete([3, 4])),
            ]
        )
        push = spaces.Box(np.float32([-1, -2]), np.float32([1, 2]))
        self.action_space = spaces.Dict([("push", push), ("gear", spaces.Discrete(3))])

    def draw(self, below):
        self.generator = (self.generator * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.generator >> 40) % below

    def observe(self):
        arm = {"joints": self.joints.copy(), "grip": self.draw(4)}
        camera = np.full((self.side, self.side, 3), self.draw(256), np.uint8)
        camera[0, 0, 1] = self.episodes % 256
        drawn = [self.draw(below) for below in (2, 3, 2, 4)]
        switches, dials = np.int8(drawn[::2]), np.int64(drawn[1::2])
        return {"arm": arm, "camera": camera, "switches": switches, "dials": dials}

    def reset(self, *, seed=None, options=None):
        options = options or {}
        if seed is not None:
            self.generator, self.episodes = seed, 0
        self.joints = np.float32([0, 0, self.draw(1000)])
        start = np.ravel(options.get("start", []))
        self.joints[: len(start)] = start[:3]
        self.label, self.fail_at = options.get("label", ""), options.get("fail_at")
        self.steps, self.episodes = 0, self.episodes + 1
        given = {"given": len(start)} if len(start) else {}
        return self.observe(), {"episodes": self.episodes, **given}

    def step(self, action):
        push, gear = np.float32(action["push"]), int(action["gear"])
        self.joints[:2] += push
        seen = self.observe()
        self.steps += 1
        if self.steps == self.fail_at:
            raise RuntimeError("the arm broke")
        outcome = float(push[0]) + gear, self.draw(9) == 0, self.steps >= 7
        which = self.draw(6)
        info = {"x": float(self.joints[0]) * 0.1, "geared": bool(gear)} if which else {}
        if which == 1:
            info["label"] = self.label
        if which == 2:
            info["push"] = push[None]
        if which >= 3:
            info[f"key {self.draw(2000)}"] = -self.steps
        return seen, *outcome, info

    def render(self):
        frame = np.zeros((2, self.side, 3), np.uint8)
        frame.flat[4] = self.generator >> 56
        return frame
