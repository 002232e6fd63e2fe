"""Envs to evaluate, the plain loop that is the oracle, and a stand-in for openpi's server."""

import os
import threading
import traceback

import gymnasium
import msgpack
import numpy as np
from gymnasium import spaces
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from stepwire import BridgeServer
from tests.helpers.faults import Client, Crash
from tests.helpers.support import address


class Worn(gymnasium.Env):
    """Its episodes are of uneven length, and each step wears it in a way that no reset undoes.

    The options "raise_at" and "crash_at" name a step, which is 0 for the reset. While the list
    `fuse` has items, a step takes one and raises it.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, wear=0.01, fuse=(), render_mode=None, needs_task=False):
        self.wear, self.worn, self.fuse = wear, 0.0, fuse
        self.render_mode, self.needs_task = render_mode, needs_task

    def _observe(self):
        if self.steps == self.options.get("raise_at"):
            raise ValueError("=the arm\nfell off")
        if self.steps == self.options.get("crash_at"):
            raise Crash
        return np.array([self.x, self.steps], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options or {}
        if self.needs_task and "task" not in self.options:
            raise KeyError("task")
        self.x, self.steps = self.np_random.normal() + self.worn, 0
        self.length = self.options.get("length") or int(self.np_random.choice([2, 3, 5, 17]))
        return self._observe(), {}

    def step(self, action):
        if self.fuse:
            raise self.fuse.pop()
        self.worn, self.steps = self.worn + self.wear, self.steps + 1
        self.x += float(action[0]) + 0.1 * self.np_random.normal()
        # Success shows for one step only, and never in the last.
        info = {"is_success": self.steps == 1 and self.x > 0}
        return self._observe(), self.x, self.steps == self.length, False, info

    def render(self):
        if self.fuse:
            raise self.fuse.pop()
        return np.full((16, 16, 3), 10 * self.steps, np.uint8)


def steer(observations, rows=None):
    """For a batch or one observation, and exact in both."""
    return np.clip(observations[..., :1] * np.float32(-0.25), -1, 1)


def in_process(make, act, seeds, options=None):
    """The returns, lengths and successes of a fresh env for each seed.

    `act(seed)` gives the episode's function from an observation to an action.
    """
    rows = []
    for seed, given in zip(seeds, options or [None] * len(seeds), strict=True):
        env, choose = make(), act(seed)
        observation, total, length, told, ended = (
            env.reset(seed=seed, options=given)[0],
            0.0,
            0,
            [],
            False,
        )
        while not ended:
            observation, reward, terminated, truncated, info = env.step(choose(observation))
            total, length, ended = total + float(reward), length + 1, terminated or truncated
            told += [bool(info["is_success"])] if "is_success" in info else []
        rows.append((total, length, any(told) if told else None))
        env.close()
    return rows


def rows_of(result):
    return list(zip(result.returns, result.lengths, result.successes, strict=True))


def served(make, sizes, link="ws", **options):
    """A server with a client of each size, in threads that start again after a Crash."""
    server, first = BridgeServer(sum(sizes), listen=address(link), **options), 0
    for size in sizes:
        Client(make, server.addresses[0], num_envs=size, first_slot=first)
        first += size
    return server


class Kitchen(gymnasium.Env):
    """Two cameras, a state and a task's text."""

    observation_space = spaces.Dict(
        front=spaces.Box(0, 255, (224, 224, 3), np.uint8),
        wrist=spaces.Box(0, 255, (224, 224, 3), np.uint8),
        state=spaces.Box(-np.inf, np.inf, (8,), np.float32),
        task=spaces.Text(100, charset="abcdefghijklmnopqrstuvwxyzé "),
    )
    action_space = spaces.Box(-1, 1, (7,), np.float32)

    def _observe(self):
        front, wrist = self.np_random.integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
        return {"front": front, "wrist": wrist, "state": self.state.copy(), "task": self.task}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.left = options["task"], int(self.np_random.integers(2, 12))
        self.state = self.np_random.normal(size=8).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.state[:7] += action
        self.left -= 1
        info = {"is_success": bool(self.state[0] > 1)}
        return self._observe(), float(self.state.sum()), not self.left, False, info


def to_request(observation):
    return {
        "observation/image": observation["front"][::-1, ::-1],
        "observation/wrist_image": observation["wrist"],
        "observation/state": observation["state"],
        "prompt": observation["task"],
        "scale": np.float32(0.5),
    }


def infer(request):
    """A chunk of ten actions, which depends on every part of the request."""
    corners = (
        request["observation/image"][0, 0, 0] / 255,
        request["observation/wrist_image"][5, 7, 1] / 255,
    )
    mixed = request["observation/state"][:7] * request["scale"] + corners[0] - corners[1] / 2
    chunk = np.sin(mixed + np.arange(10)[:, None] * len(request["prompt"]))
    return {"actions": chunk.astype(np.float32), "server_timing": {"infer_ms": 1.5}}


def by_chunks(ask, used):
    """For `in_process`: so many actions of each chunk."""

    def act(seed):
        queue = []

        def choose(observation):
            queue[:] = queue or ask(to_request(observation))["actions"][:used]
            return queue.pop(0)

        return choose

    return act


def _pack(value):
    return {
        b"__ndarray__": True,
        b"data": value.tobytes(),
        b"dtype": value.dtype.str,
        b"shape": value.shape,
    }


def _unpack(sent):
    if b"__ndarray__" in sent:
        return np.frombuffer(sent[b"data"], sent[b"dtype"]).reshape(sent[b"shape"])
    return np.dtype(sent[b"dtype"]).type(sent[b"data"]) if b"__npgeneric__" in sent else sent


class PolicyServer:
    """A stand-in for openpi's. The heavy suite checks it against the package openpi-client.

    `answer` may return bytes to send as they are, or None to hang up.
    """

    def __init__(self, answer=infer):
        self.answer, self.handshakes, self.messages = answer, [], []
        self._server = serve(self._talk, "127.0.0.1", 0, compression=None, max_size=None)
        self.port = self._server.socket.getsockname()[1]
        self.address = f"ws://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _talk(self, connection):
        self.handshakes.append(connection.request)
        try:
            connection.send(msgpack.packb({"pid": os.getpid()}))
            for message in connection:
                self.messages = [*self.messages[-1:], message]
                answer = self.answer(msgpack.unpackb(message, object_hook=_unpack))
                if answer is None:
                    return
                connection.send(
                    answer if type(answer) is bytes else msgpack.packb(answer, default=_pack)
                )
        except ConnectionClosed:
            pass
        except Exception:
            connection.send(traceback.format_exc())
            connection.close(1011)

    def close(self):
        self._server.shutdown()
