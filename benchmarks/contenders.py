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
import zmq

from benchmarks import plugrl_client
from benchmarks.timing import Contender
from stepwire import BridgeServer
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local

NUM_ENVS = 16
Make = Callable[[], Any]
_fork = multiprocessing.get_context("fork")


def stepping(env: Any, action_space: Any) -> Contender:
    action_space.seed(0)
    actions = np.array([action_space.sample() for _ in range(env.num_envs)])
    env.reset()
    return Contender(partial(env.step, actions), env.close)


def gymnasium_env(kind: Any, make: Make) -> Contender:
    env = kind([make] * NUM_ENVS, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    return stepping(env, env.single_action_space)


def subproc(make: Make) -> Contender:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    env = SubprocVecEnv([make] * NUM_ENVS, "fork")
    return stepping(env, env.action_space)


def dummy(make: Make) -> Contender:
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = DummyVecEnv([make] * NUM_ENVS)
    return stepping(env, env.action_space)


def bridge(make: Make, link: str, clients: int, count: int = NUM_ENVS, **options: Any) -> Contender:
    if link != "shm":
        options["listen"] = f"{link}://127.0.0.1:0"
    env = BridgeVectorEnv(
        count, launcher=Local(make, clients), autoreset_mode="SameStep", **options
    )
    return stepping(env, env.single_action_space)


def bridge_sb3(make: Make, clients: int) -> Contender:
    from stepwire.sb3 import BridgeVecEnv

    env = BridgeVecEnv(NUM_ENVS, launcher=Local(make, clients))
    return stepping(env, env.action_space)


def plugrl(make: Make, clients: int) -> Contender:
    sample = make()
    key = {"image_key": "obs"} if sample.observation_space.dtype == np.uint8 else {}
    server = BridgeServer(NUM_ENVS, port=0, action_space=sample.action_space, **key)
    for _ in range(clients):
        arguments = server.addresses[0], make, NUM_ENVS // clients
        _fork.Process(target=plugrl_client.serve, args=arguments, daemon=True).start()
    with contextlib.redirect_stderr(None), contextlib.redirect_stdout(None):
        env = BridgeVectorEnv(server)
    return stepping(env, sample.action_space)


def _bare_envs(make: Make, count: int) -> Callable[[Any], Any]:
    """From actions to a batch of observations, and nothing else."""
    envs = [make() for _ in range(count)]
    batch = np.array([env.reset()[0] for env in envs])

    def step(actions: Any) -> Any:
        for index, env in enumerate(envs):
            batch[index] = env.step(actions[index])[0]
        return batch

    return step


def _bare_share(make: Make, clients: int) -> tuple[Any, Callable[[], Any]]:
    """One client's actions, and what makes a fresh batch with a row for each client."""
    sample, share = make(), NUM_ENVS // clients
    actions = np.zeros((share, *sample.action_space.shape), sample.action_space.dtype)
    space = sample.observation_space
    return actions, partial(np.empty, (clients, share, *space.shape), space.dtype)


def floor(make: Make, clients: int) -> Contender:
    """Bare TCP: actions out, observations straight into a fresh batch, and nothing else."""
    actions, fresh_batch = _bare_share(make, clients)

    def serve(address: Any) -> None:
        step_envs = _bare_envs(make, len(actions))
        sock = socket.create_connection(address)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sock.recv_into(actions, 0, socket.MSG_WAITALL):
            sock.sendall(step_envs(actions))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(clients):
            _fork.Process(target=serve, args=[listener.getsockname()], daemon=True).start()
        socks = [listener.accept()[0] for _ in range(clients)]
    for sock in socks:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def step() -> Any:
        for sock in socks:
            sock.sendall(actions)
        batch = fresh_batch()
        for sock, rows in zip(socks, batch, strict=True):
            sock.recv_into(rows, 0, socket.MSG_WAITALL)
        return batch

    return Contender(step, lambda: [sock.shutdown(socket.SHUT_RDWR) for sock in socks])


def floor_zeromq(make: Make, clients: int) -> Contender:
    """The same through ZeroMQ's ROUTER and DEALER, with one frame each way."""
    actions, fresh_batch = _bare_share(make, clients)

    def serve(address: str, index: int) -> None:
        step_envs = _bare_envs(make, len(actions))
        sock = zmq.Context().socket(zmq.DEALER)
        sock.routing_id = b"%d" % index
        sock.connect(address)
        sock.send(b"")
        while sock.recv_into(actions):
            batch = step_envs(actions)
            sock.send(batch, copy=batch.nbytes < 1 << 20)

    router = zmq.Context().socket(zmq.ROUTER)
    address = f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"
    for index in range(clients):
        _fork.Process(target=serve, args=(address, index), daemon=True).start()
    names = [router.recv_multipart()[0] for _ in range(clients)]

    def send(message: Any) -> None:
        for name in names:
            router.send(name, int(zmq.SNDMORE))
            router.send(message)

    def step() -> Any:
        send(actions)
        batch = fresh_batch()
        for _ in names:
            router.recv_into(batch[int(router.recv())])
        return batch

    return Contender(step, lambda: (send(b""), router.context.destroy(1000)))


def pipes(make: Make, workers: int) -> Contender:
    """Workers that never spin: each has a SyncVectorEnv, and blocks on a pipe."""

    def serve(pipe: Any) -> None:
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        env = gymnasium.vector.SyncVectorEnv([make] * (NUM_ENVS // workers), autoreset_mode=mode)
        env.reset()
        while (actions := pipe.recv()) is not None:
            pipe.send(env.step(actions))

    ends = [_fork.Pipe() for _ in range(workers)]
    for _, theirs in ends:
        _fork.Process(target=serve, args=[theirs], daemon=True).start()
    space = make().action_space
    space.seed(0)
    shares = np.split(np.array([space.sample() for _ in range(NUM_ENVS)]), workers)

    def step() -> Any:
        for (pipe, _), share in zip(ends, shares, strict=True):
            pipe.send(share)
        *columns, infos = zip(*[pipe.recv() for pipe, _ in ends], strict=True)
        return *map(np.concatenate, columns), infos

    return Contender(step, lambda: [pipe.send(None) for pipe, _ in ends])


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


def puffer(pufferlib: Any, make: Make, workers: int) -> Contender:
    """It overwrites its arrays on the next step, so this adds the copy that makes them safe."""

    def create(buf: Any = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(make(), buf=buf)

    options = {"num_envs": NUM_ENVS, "num_workers": workers, "overwork": True}
    env = pufferlib.vector.make(create, backend=pufferlib.vector.Multiprocessing, **options)
    overwriting = stepping(env, env.single_action_space).step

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
    return Contender(copying, partial(send, signal.SIGKILL), awake)
