"""stepwire and its peers, each through its public interface with default options."""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from benchmarks import plugrl_client
from benchmarks.timing import Contender
from stepwire import BridgeServer
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local

NUM_ENVS = 16
Make = Callable[[], Any]
_fork = multiprocessing.get_context("fork")


def _stepping(env: Any, action_space: Any) -> Contender:
    action_space.seed(0)
    actions = np.array([action_space.sample() for _ in range(env.num_envs)])
    env.reset()
    return Contender(partial(env.step, actions), env.close)


def gymnasium_env(kind: Any, make: Make) -> Contender:
    env = kind([make] * NUM_ENVS, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    return _stepping(env, env.single_action_space)


def subproc(make: Make) -> Contender:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    env = SubprocVecEnv([make] * NUM_ENVS, "fork")
    return _stepping(env, env.action_space)


def bridge(make: Make, link: str, clients: int, count: int = NUM_ENVS, **options: Any) -> Contender:
    if link != "shm":
        options["listen"] = f"{link}://127.0.0.1:0"
    env = BridgeVectorEnv(count, launcher=Local(make, clients), **options)
    return _stepping(env, env.single_action_space)


def bridge_sb3(make: Make, clients: int) -> Contender:
    from stepwire.sb3 import BridgeVecEnv

    env = BridgeVecEnv(NUM_ENVS, launcher=Local(make, clients))
    return _stepping(env, env.action_space)


def plugrl(make: Make, clients: int) -> Contender:
    sample = make()
    key = {"image_key": "obs"} if sample.observation_space.dtype == np.uint8 else {}
    server = BridgeServer(NUM_ENVS, port=0, action_space=sample.action_space, **key)
    for _ in range(clients):
        arguments = server.addresses[0], make, NUM_ENVS // clients
        _fork.Process(target=plugrl_client.serve, args=arguments, daemon=True).start()
    with contextlib.redirect_stderr(None), contextlib.redirect_stdout(None):
        env = BridgeVectorEnv(server)
    return _stepping(env, sample.action_space)


def floor(make: Make, clients: int) -> Contender:
    """Bare TCP: actions out, observations straight into a fresh batch, and nothing else."""
    sample, share = make(), NUM_ENVS // clients
    space = sample.observation_space
    actions = np.zeros((share, *sample.action_space.shape), sample.action_space.dtype)

    def serve(address: Any) -> None:
        envs, batch = [make() for _ in range(share)], np.zeros((share, *space.shape), space.dtype)
        for env in envs:
            env.reset()
        sock = socket.create_connection(address)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sock.recv_into(actions, 0, socket.MSG_WAITALL):
            for index, env in enumerate(envs):
                batch[index] = env.step(actions[index])[0]
            sock.sendall(batch)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(clients):
            _fork.Process(target=serve, args=[listener.getsockname()], daemon=True).start()
        socks = [listener.accept()[0] for _ in range(clients)]
    for sock in socks:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def step() -> Any:
        for sock in socks:
            sock.sendall(actions)
        batch = np.empty((clients, share, *space.shape), space.dtype)
        for sock, rows in zip(socks, batch, strict=True):
            sock.recv_into(rows, 0, socket.MSG_WAITALL)
        return batch

    return Contender(step, lambda: [sock.shutdown(socket.SHUT_RDWR) for sock in socks])


def import_pufferlib() -> Any:
    """The module, or None. Importing it leaves a link in the working folder."""
    here = os.getcwd()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(None):
        os.chdir(folder)
        try:
            import pufferlib.vector
        except ImportError:
            return None
        finally:
            os.chdir(here)
    return pufferlib


def puffer(pufferlib: Any, make: Make, workers: int, copy: bool) -> Contender:
    def create(buf: Any = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(make(), buf=buf)

    options = {"num_envs": NUM_ENVS, "num_workers": workers, "overwork": True}
    env = pufferlib.vector.make(create, backend=pufferlib.vector.Multiprocessing, **options)
    overwriting = _stepping(env, env.single_action_space).step

    def send(number: int) -> None:
        for process in env.processes:
            os.kill(process.pid, number)

    @contextlib.contextmanager
    def awake() -> Iterator[None]:
        """Its idle workers spin, so they are stopped while others run."""
        send(signal.SIGCONT)
        yield
        send(signal.SIGSTOP)

    def copying() -> Any:
        return [array.copy() for array in overwriting()[:4]]

    send(signal.SIGSTOP)
    return Contender(copying if copy else overwriting, partial(send, signal.SIGKILL), awake)
