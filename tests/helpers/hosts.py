"""Real `stepwire serve` processes, and the envs that they serve in tests."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from stepwire._cli import status
from stepwire._client.trainer_connection import TrainerConnection
from tests.helpers.support import STEPWIRE, assert_same, client_environment, until

DRIFT = "tests.helpers.hosts:Drift"


class Drift(gymnasium.Env):
    """Each observation depends on its seed, its episode's actions, and the attribute `gain`."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, size=3, start=0.0, label=None, fail=None):
        time.sleep(start)
        if fail:
            raise KeyError(fail)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.gain, self.label, self.made_at = 1.0, label, time.monotonic()

    def _observe(self):
        return np.float32(self.x) + np.arange(*self.observation_space.shape, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(), 0
        return self._observe(), {}

    def step(self, action):
        if (flag := Path(str(self.label))).name == "hang" and flag.exists():
            flag.unlink()
            time.sleep(600)
        self.x += self.gain * float(action[0]) + self.np_random.normal()
        self.t += 1
        return self._observe(), self.x, False, self.t == 7, {}

    def draw(self):
        return np.random.random()

    def variable(self, name):
        return os.environ.get(name)


class Twins:
    """Steps a bridge and the same envs in-process, and holds each result against the other."""

    def __init__(self, envs, **kwargs):
        self.envs, self._random = envs, np.random.default_rng(0)
        self.here = gymnasium.vector.SyncVectorEnv([lambda: Drift(**kwargs)] * envs.num_envs)
        assert_same(envs.reset(seed=3)[0], self.here.reset(seed=3)[0])

    def set_attr(self, name, value):
        self.envs.set_attr(name, value)
        self.here.set_attr(name, value)

    def step(self, count=10):
        for _ in range(count):
            actions = self._random.uniform(-1, 1, (self.envs.num_envs, 1)).astype(np.float32)
            assert_same(self.envs.step(actions)[:4], self.here.step(actions)[:4])


class Host:
    """`stepwire serve`, once it is listening."""

    def __init__(
        self, env=DRIFT, *flags, listen="ws://127.0.0.1:0", before=(), cwd=None, **variables
    ):
        self._token, self._before = variables.get("STEPWIRE_TOKEN"), list(before)
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*before, *STEPWIRE, "serve", env, "--listen", listen, *map(str, flags)],
            cwd=cwd,
            env=client_environment(**variables),
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    @property
    def address(self):
        def said():
            found = re.search(r"Serving \S+ at (\S+),", self.output())
            assert found or self.process.poll() is None, self.output()
            return found

        return until(said, 60)[1]

    def output(self):
        return Path(self._output.name).read_text()

    def status(self):
        if self._before:  # it is in another network
            command = [*self._before, *STEPWIRE, "status", "--json", self.address]
            variables = client_environment(STEPWIRE_TOKEN=self._token)
            return json.loads(subprocess.check_output(command, env=variables))
        connection = TrainerConnection(self.address, self._token)
        try:
            return status._fetch(connection)
        finally:
            connection.close()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self, number=signal.SIGKILL):
        """Returns once all that it had started has gone too."""
        family = self.family()
        self.process.send_signal(number)
        self.process.wait(30)
        until(lambda: all(map(has_gone, family)))

    def close(self):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait(30)
        self._output.close()


def has_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
