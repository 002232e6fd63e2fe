"""A PlugRL v1 env client that shares no code with stepwire, to test the server against.

python tests/helpers/plugrl_client.py ws://127.0.0.1:8800 --env probe --num-envs 3
"""

import argparse
import asyncio
import os
import threading
from concurrent.futures import Future

import msgpack
import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus

STOP = "plugrl-server-stop"
RESYNC = "plugrl-server-resync"
REUSE = "reuse-feedback-obs"


def pack_array(value):
    """The map that stands for a numpy array or scalar. Its keys are bin, not str."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OVc":
        return {
            b"__ndarray__": True,
            b"data": value.tobytes(),
            b"dtype": value.dtype.str,
            b"shape": list(value.shape),
        }
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise TypeError(f"PlugRL cannot carry {value!r}")


def unpack_array(fields):
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"]).copy()
    if b"__npgeneric__" in fields:
        return np.dtype(fields[b"dtype"]).type(fields[b"data"])
    return fields


def pack(message):
    return msgpack.packb(message, default=pack_array)


def unpack(data):
    def refuse(code, _):
        raise ValueError(f"msgpack extension type {code}")

    return msgpack.unpackb(data, object_hook=unpack_array, ext_hook=refuse)


# The envs have Gymnasium's reset and step, and an `action_shape`. An observation is one env's
# {"states": {...}, "images": {...}}.


class Probe:
    """Shows the step in the episode and the last action, and ends after 3, 5 or 7 steps."""

    def __init__(self, index, action_dim=2):
        self.index = index
        self.action_shape = (action_dim,)

    def reset(self, seed=None):
        self.t, self.a = 0, np.zeros(self.action_shape)
        return self.observe(), {}

    def step(self, action):
        self.t, self.a = self.t + 1, np.array(action, np.float64)
        return self.observe(), 1.0, self.t == 3 + 2 * (self.index % 3), False, {}

    def observe(self):
        return {"states": {"t": np.array([self.t], np.float64), "a": self.a}, "images": {}}

    def ramp(self, shape, salt):
        """Bytes that differ by position, env, step and action, so that any mix-up shows."""
        start = 31 * self.index + 7 * self.t + int(self.a.sum()) + salt
        return ((np.arange(np.prod(shape)) + start) % 251).astype(np.uint8).reshape(shape)


class AtariLike(Probe):
    """The probe's episodes, with four grey frames and a Discrete action."""

    def __init__(self, index, action_dim=None):
        self.index = index
        self.action_shape = ()

    def observe(self):
        return {"states": {}, "images": {str(k): self.ramp((84, 84, 1), k) for k in range(4)}}


class Reference(Probe):
    """The probe's episodes, with the two states and two cameras of the reference clients."""

    def observe(self):
        return {
            "states": {
                "robot_state": np.arange(10) / 10 + 100 * self.index + self.t,
                "joint_angles": np.resize(self.a, 5),
            },
            "images": {"base": self.ramp((224, 224, 3), 0), "wrist": self.ramp((112, 112, 3), 1)},
        }


class Camera(Probe):
    """The probe's episodes, with the state `obs` and one small image, `eye`."""

    def __init__(self, index, shape=(4, 6, 3), dtype="u1", action_dim=2):
        super().__init__(index, action_dim)
        self.shape, self.dtype = shape, np.dtype(dtype)

    def observe(self):
        image = self.ramp(self.shape, 0)
        image = (image / 251 if self.dtype.kind == "f" else image).astype(self.dtype)
        return {"states": {"obs": np.array([self.t, 0.5])}, "images": {"eye": image}}


class Gym:
    """A Gymnasium env, whose observation is the state `obs`."""

    def __init__(self, env_id):
        import gymnasium

        self.env = gymnasium.make(env_id)
        self.action_shape = self.env.action_space.shape

    def reset(self, seed=None):
        obs, info = self.env.reset(seed=seed)
        return self.wrap(obs), info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.wrap(obs), *rest

    def wrap(self, obs):
        state = np.array(obs).ravel()
        state = state if state.dtype == np.float64 else state.astype(np.float32)
        return {"states": {"obs": state}, "images": {}}


SYNTHETIC = {"probe": Probe, "atari-like": AtariLike, "reference": Reference}
SYNTHETIC["depth"] = lambda index, action_dim: Camera(index, (4, 6), "f4", action_dim)


def make_envs(env, num_envs, first_env=0, action_dim=2):
    indices = range(first_env, first_env + num_envs)
    return [SYNTHETIC[env](i, action_dim) if env in SYNTHETIC else Gym(env) for i in indices]


def stack(rows):
    return np.array(rows, rows[0].dtype)  # np.stack would make a big-endian dtype native


class Batch:
    """One connection's envs, and the messages about them. It outlives a reconnect."""

    def __init__(self, envs, seed, text, replan_steps=None):
        """With `replan_steps`, only that many actions of each chunk are applied."""
        self.envs, self.text, self.replan_steps = envs, text, replan_steps
        self.obs = [env.reset(seed=seed + i)[0] for i, env in enumerate(envs)]
        self.indices = np.arange(len(envs), dtype="<i8")
        self.chunks = np.zeros(len(envs), "<i8")
        self.lengths = np.zeros(len(envs), "<i8")
        self.returns = np.zeros(len(envs))
        self.finished = 0

    def observation(self, rows=slice(None)):
        stacked = {
            kind: {name: stack([o[kind][name] for o in self.obs])[rows] for name in names}
            for kind, names in self.obs[0].items()
        }
        return {**stacked, "text": np.array([self.text] * len(self.envs))[rows]}

    def message(self, kind, data):
        ids = {"env_indices": self.indices, "step_ids": self.chunks.copy()}
        return {"message_type": kind, "data": data, **ids}

    def infer(self, reused=None):
        if reused is None:
            return self.message("infer", self.observation())
        return {**self.message("infer", self.observation(~reused)), "reuse": reused}

    def check(self, data):
        """The action array, if it is one that a real client could apply."""
        action = data["action"]
        if list(data["env_ids"]) != list(self.indices):
            raise ValueError(f"an action for envs {data['env_ids']}, not {self.indices}")
        shape = (len(self.envs), *self.envs[0].action_shape)
        if action.shape[1:] != shape or not len(action):
            raise ValueError(f"an action of shape {action.shape}, not [H, *{shape}]")
        if action.dtype.kind not in "iub" and action.dtype.str[1:] not in ("f4", "f8"):
            raise ValueError(f"an action of dtype {action.dtype}")
        return action

    def step(self, chunk):
        """Apply `[H, n, ...]` actions. Returns the feedback and which episodes ended."""
        n = len(self.envs)
        rewards, terminated, truncated = np.zeros(n), np.zeros(n, bool), np.zeros(n, bool)
        infos = [{}] * n
        for i, env in enumerate(self.envs):
            for action in chunk[: self.replan_steps, i]:
                self.obs[i], reward, terminated[i], truncated[i], infos[i] = env.step(action)
                rewards[i] += reward
                self.lengths[i] += 1
                if terminated[i] or truncated[i]:
                    break
        self.returns += rewards
        ended = terminated | truncated
        info = {k: np.array([i[k] for i in infos]) for k in infos[0] if all(k in i for i in infos)}
        info = {key: column for key, column in info.items() if column.dtype != object}
        info["is_step_success"] = np.array([bool(i.get("is_success")) for i in infos])
        if ended.any():
            success = info["is_step_success"] & ended
            info["episode"] = {
                "r": self.returns * ended,
                "l": self.lengths * ended,
                "s": success,
                "mask": ended,
                "mean_success_rate": float(success[ended].mean()),
            }
        data = {"rewards": rewards, "terminated": terminated, "truncated": truncated, "info": info}
        feedback = self.message("feedback", {"obs": self.observation(), **data})
        self.chunks += 1
        for i in np.flatnonzero(ended):
            self.obs[i] = self.envs[i].reset()[0]
            self.chunks[i] = self.lengths[i] = self.returns[i] = 0
            self.finished += 1
        return feedback, ended


async def receive(socket, kind):
    data = await socket.recv()
    if isinstance(data, str):
        raise ValueError(f"a text message: {data!r}")
    message = unpack(data)
    if message["message_type"] != kind:
        raise ValueError(f"{message['message_type']!r} where {kind!r} was due")
    return message["data"]


async def serve(
    url,
    envs,
    *,
    seed=0,
    reuse=False,
    api_key=None,
    episodes=None,
    text="do the task",
    ping=20.0,
    retry=0.1,
    on_first_infer=None,
    replan_steps=None,
    outlives_failure=True,
):
    """Serve `envs` (see `make_envs`), the i-th seeded with `seed + i`. Returns "stop" or "quota".

    Like the real clients, it retries for ever when the server is absent or goes without a stop.
    Unless it `outlives_failure`, the close code 1011 makes it return "failed" instead.
    """
    batch = Batch(envs, seed, text, replan_steps)
    headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
    options = {"compression": None, "max_size": None, "ping_interval": ping, "ping_timeout": ping}
    while True:
        greeted = False
        try:
            async with connect(url, additional_headers=headers, **options) as socket:
                metadata = await receive(socket, "metadata")
                greeted = True
                if metadata.get("protocol_version", 1) != 1:
                    raise ValueError(f"protocol version {metadata['protocol_version']}")
                reusing = reuse and REUSE in metadata.get("features", [])
                reused = None
                while episodes is None or batch.finished < episodes:
                    await socket.send(pack(batch.infer(reused)))
                    if on_first_infer:
                        on_first_infer()
                        on_first_infer = None
                    feedback, ended = batch.step(batch.check(await receive(socket, "action")))
                    await socket.send(pack(feedback))
                    reused = ~ended if reusing else None
                return "quota"
        except ConnectionClosed as closed:
            reason = closed.rcvd.reason if closed.rcvd and closed.rcvd.code == 1001 else None
            if reason == STOP and greeted:
                return "stop"
            if reason == RESYNC:
                continue
            if closed.rcvd and closed.rcvd.code == 1011 and not outlives_failure:
                return "failed"
        except (OSError, asyncio.TimeoutError, InvalidHandshake) as error:
            # The protocol leaves a refused key open. Failing lets a test see the refusal.
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise
        await asyncio.sleep(retry)


def start_client(port, *envs, **options):
    """`serve` in a thread, which ends with the run. Returns a future of why it ended."""
    ended = Future()
    serving = serve(f"ws://127.0.0.1:{port}", envs, outlives_failure=False, **options)

    def run():
        try:
            ended.set_result(asyncio.run(serving))
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return ended


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--env", default="probe", help=f"{', '.join(SYNTHETIC)} or a Gymnasium id")
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--first-env", type=int, default=0, help="the number of the first env")
    parser.add_argument("--seed", type=int, default=0, help="env number i is seeded with SEED + i")
    parser.add_argument("--action-dim", type=int, default=2, help="for probe, reference and depth")
    parser.add_argument("--reuse", action="store_true", help=f"use {REUSE} if it is offered")
    parser.add_argument("--api-key-env", metavar="VAR", help="the variable that holds the key")
    parser.add_argument("--episodes", type=int, metavar="QUOTA", help="leave after this many")
    args = parser.parse_args()
    asyncio.run(
        serve(
            args.url,
            make_envs(args.env, args.num_envs, args.first_env, args.action_dim),
            seed=args.seed + args.first_env,
            reuse=args.reuse,
            api_key=os.environ[args.api_key_env] if args.api_key_env else None,
            episodes=args.episodes,
            on_first_infer=lambda: print("sent first infer", flush=True),
        )
    )


if __name__ == "__main__":
    main()
