"""A usual step takes short cuts on both sides. They must change nothing, whatever follows it."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from stepwire.gym import BridgeVectorEnv
from stepwire.server._stepping.stepper import Stepper
from tests.helpers.faults import LARGE
from tests.helpers.support import address, assert_same
from tests.helpers.threads import Threads

SMALL, WIDE = (spaces.Box(-9, 9, (size,), np.float32) for size in (3, LARGE))
OBSERVATIONS = {
    "small": SMALL,
    "large": WIDE,
    "both": spaces.Dict(a=SMALL, b=WIDE, c=spaces.Discrete(5), d=spaces.Box(0, 1, (0,))),
}


class Quiet(gymnasium.Env):
    """Seldom has an info or ends. Its reward tells the values and dtype of the action."""

    action_space = spaces.Box(-1, 1, (2, 2), np.float32)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = float(action.ravel() @ [1.0, 2, 3, 4]) + action.itemsize
        *ends, tells = (self.np_random.random(3) < 0.02).tolist()
        return self._observe(), reward, *ends, {"reward": reward} if tells else {}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_usual_and_unusual_steps_in_any_order(link, name, mode, closing, monkeypatch):
    in_full = []  # the steps that took no short cut
    real = Stepper._tally
    monkeypatch.setattr(Stepper, "_tally", lambda *a: in_full.append(1) or real(*a))
    makers = [lambda: Quiet(copy.deepcopy(OBSERVATIONS[name]))] * 3
    options = {"listen": address(link), "launcher": Threads(makers, 2)}
    bridge = closing(BridgeVectorEnv(autoreset_mode=mode, **options))
    local, random = SyncVectorEnv(makers, autoreset_mode=mode), np.random.default_rng(0)
    forms = [np.copy] * 6 + [np.asfortranarray, partial(np.array, dtype=np.float64)]
    ours, theirs = [bridge.reset(seed=1)], [local.reset(seed=1)]
    for _ in range(120):
        actions = random.choice(forms)(random.uniform(-1, 1, (3, 2, 2)).astype(np.float32))
        theirs.append(local.step(actions))
        bridge.step_async(actions)
        actions[:] = 0
        ours.append(bridge.step_wait())
        if random.random() < 0.05:
            with pytest.raises(ValueError, match="has shape"):
                bridge.step(actions.reshape(3, 4))
        if random.random() < 0.05:
            ours.append(bridge.reset()), theirs.append(local.reset())
    assert_same(ours, theirs)
    assert 50 < 120 - len(in_full) < 110
