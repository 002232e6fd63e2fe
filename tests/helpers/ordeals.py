"""PPO runs under faults. The fast tests and `make soak` differ only in the numbers."""

import contextlib
import random
import threading
from functools import cache, partial

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwire import BridgeServer
from stepwire.launch import Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.faults import Client, each_client, kill
from tests.helpers.proxy import Proxy
from tests.helpers.support import address, log_rows, pids, weights

ENV, KWARGS = "Pendulum-v1", {"max_episode_steps": 25}


def ppo(env, steps, each_step=lambda step: None):
    """The weights after `steps` steps of four envs."""
    small = {"n_steps": 32, "n_epochs": 2, "policy_kwargs": {"net_arch": [16]}}
    model = PPO("MlpPolicy", env, seed=7, device="cpu", **small)

    def callback(*_):
        each_step(model.num_timesteps // 4)
        return True

    return weights(model.learn(steps * 4, callback))


@cache
def in_process(steps):
    return ppo(DummyVecEnv([partial(gymnasium.make, ENV, **KWARGS)] * 4), steps)


def survive_cuts(link, cuts, steps):
    """Returns how many cuts of each kind there were."""
    with (
        BridgeServer(4, listen=address(link), timeout=60) as server,
        contextlib.closing(Proxy(server.addresses[0], seed=6)) as proxy,
    ):
        options = {"num_envs": 2, "env_kwargs": KWARGS}
        clients = [Client(ENV, proxy.address, first_slot=slot, **options) for slot in (0, 2)]
        env = BridgeVecEnv(server)
        proxy.cuts_left = cuts
        assert ppo(env, steps) == in_process(steps)
        assert proxy.cuts.total() == cuts
        assert min(each_client(server, "reconnects")) > 0
        server.close()
        assert [client.outcome() for client in clients] == [None, None]
    return proxy.cuts


def survive_kills(link, kills, steps, log):
    chance, timers = random.Random(2), []
    # Apart, so that each kill finds a live client. Some land in a step, and some between two.
    moments = [steps * index // kills + chance.randrange(2, 20) for index in range(kills)]
    options = {"listen": address(link), "on_client_lost": "replay", "episode_log": log}
    with BridgeServer(4, launcher=Local(ENV, 2, env_kwargs=KWARGS), **options) as server:

        def each_step(step):
            if step in moments:
                victim = chance.choice(pids(server))
                timers.append(threading.Timer(chance.random() / 500, kill, [victim]))
                timers[-1].start()
            if step - 5 in moments:
                timers.pop().join()

        assert ppo(BridgeVecEnv(server), steps, each_step) == in_process(steps)
        assert sum(each_client(server, "restarts")) == kills
    assert [row[4] for row in log_rows(log)] == [25] * (steps // 25 * 4)
