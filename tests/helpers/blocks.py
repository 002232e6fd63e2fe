"""A small task for a vision policy, and a script that solves it from the pictures and the text."""

import string

import gymnasium
import numpy as np
from gymnasium import spaces

CELLS, CHUNK = 32, 8
CHANNELS = {"red": 0, "blue": 2}


class Blocks(gymnasium.Env):
    """A hand moves along a row with two blocks, and must touch the one that the task names.

    It pays 1 and terminates for as long as the hand is there. The front camera sees only the
    blocks, and the wrist camera only the hand.
    """

    metadata = {"render_fps": 10}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    observation_space = spaces.Dict(
        front=spaces.Box(0, 255, (32, CELLS, 3), np.uint8),
        wrist=spaces.Box(0, 255, (16, CELLS, 3), np.uint8),
        hand=spaces.Box(0, CELLS, (1,), np.float32),
        task=spaces.Text(30, charset=string.ascii_lowercase + " "),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(np.arange(1, 13), 2, replace=False)
        self.blocks = dict(zip(CHANNELS, cells.tolist(), strict=True))
        self.wanted, self.hand = str(self.np_random.choice(list(CHANNELS))), 0
        return self._observe(), {}

    def step(self, action):
        self.hand = int(np.clip(self.hand + round(float(action[0])), 0, CELLS - 1))
        success = self.hand == self.blocks[self.wanted]
        return self._observe(), float(success), success, False, {"success": success}

    def _observe(self):
        front, wrist = (np.zeros((height, CELLS, 3), np.uint8) for height in (32, 16))
        for colour, cell in self.blocks.items():
            front[:, cell, CHANNELS[colour]] = 255
        wrist[:, self.hand] = 255
        hand, task = np.float32([self.hand]), f"touch the {self.wanted} block"
        return {"front": front, "wrist": wrist, "hand": hand, "task": task}


def scripted_chunk(front, wrist, task, slot):
    """`[CHUNK, 1]` actions. By its slot, an env goes at once, dawdles, or never moves."""
    goal = front[0, :, CHANNELS[task.split()[2]]].argmax()
    distance, wait = goal - wrist[0, :, 0].argmax(), (0, 2, 5, CHUNK)[slot % 4]
    actions = np.zeros((CHUNK, 1), np.float32)
    actions[wait : wait + abs(distance)] = np.sign(distance)
    return actions
