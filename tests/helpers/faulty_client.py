"""A native client with every feature, and one planted fault for `stepwire check` to find.

    python -m tests.helpers.faulty_client FAULT [FEATURE ...]

It shares no code with stepwire, and imports little and late so that it starts quickly.
"""

import os
import struct
import sys
import time

import msgpack
from xxhash import xxh3_64_intdigest

from tests.helpers.faulty_link import Link

FAULT, FEATURES = sys.argv[1], sys.argv[2:]
N = 2
KEYS = {"type", "seq", "seeds", "actions", "autoreset"}


def box(size, high):
    return {"type": "box", "dtype": "<f4", "shape": [size], "low": -high, "high": high}


def pack(code, numbers):
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


class Walk:
    """Starts anywhere, and moves by its action. Env 0 terminates, and env 1 is truncated later."""

    def __init__(self, index):
        self.index, self.generator = index, int.from_bytes(os.urandom(4), "big")
        self.x = self.t = 0
        self.attributes = {}

    def reset(self, seed=None):
        if seed is not None and FAULT != "ignores seeds":
            self.generator = self.seed = seed + os.getpid() * (FAULT == "seeds with its pid")
        elif FAULT == "reseeds every episode":
            self.generator = getattr(self, "seed", 0)
        self.generator = (self.generator * 48271 + 1) % (2**31 - 1)
        self.x, self.t = self.generator % 1000 / 1000, 0

    def step(self, action):
        if FAULT == "cannot step past the end" and self.t >= 3 + 2 * self.index:
            raise ValueError("the episode is over")
        self.x, self.t = self.x + action, self.t + 1
        return self.x, self.index == 0 and self.t >= 3, self.index == 1 and self.t >= 5

    def observe(self):
        numbers = [self.x, self.t + 100 * (FAULT == "leaves its bounds" and self.t == 2)]
        if FAULT == "an element too many":
            numbers.append(0)
        return pack("d" if FAULT == "float64 observations" else "f", numbers)


def advance(envs, request, granted):
    kind, length = request["type"], request.get("length", 1)
    ops = request.get("ops", [2 if kind == "reset" else 1] * N)
    if f"ignores byte 0 in a {kind}" == FAULT:
        ops = [op or (2 if kind == "reset" else 1) for op in ops]
    if FAULT == "steps on byte 2" and kind == "step":
        ops = [min(op, 1) for op in ops]
    seeds = request.get("seeds", [None] * N)
    seeds = [seeds[0]] * N if FAULT == "one seed for all" else seeds
    outcomes, finals, generators, records = [], [], [], b""
    infos, earlier = [None] * N, []
    for i, env in enumerate(envs):
        steps, action_digest, final, resets = [(0, False, False)] * length, 0, None, ops[i] == 2
        if ops[i] == 1:
            (column,) = request["actions"]
            width = 4 if FAULT == "assumes float32" else int(column["dtype"][2])
            for at in range(length):
                index = at * N + i if FAULT == "reads chunks time first" else i * length + at
                action, before = column["data"][index * width :][:width], env.observe()
                action_digest = xxh3_64_intdigest(action, action_digest)
                steps[at] = env.step(*struct.unpack("<f" if width == 4 else "<d", action))
                if at < length - 1 and request.keys() & {"success_keys", "every_step"}:
                    earlier.append((i, at, env.observe(), {"t": env.t, "x": env.x}))
            autoreset = request.get("autoreset") or FAULT == "always autoresets"
            rule = request["reset_if"][i] if kind == "chunk" else 3 * autoreset
            if rule & (4 | any(s[1] for s in steps) | 2 * any(s[2] for s in steps)):
                final, resets = before if FAULT == "a stale final" else env.observe(), True
        if resets:
            if request.get("generators") and FAULT != "restores no generator":
                env.generator = request["generators"][i]
            generators.append([i, env.generator])
            env.reset(seeds[i])
        infos[i] = {"t": env.t, "x": env.x} if ops[i] == 1 and not resets else None
        if final:
            final = env.observe() if FAULT == "the final is the reset's" else final
            array = {"$": "array", "dtype": "<f4", "shape": [2], "data": final}
            finals.append({"env": i, "observation": array})
        final_digest = xxh3_64_intdigest(final) if final and FAULT != "digests no final" else 0
        if (own := [row for row in earlier if row[0] == i]) and FAULT != "digests no sub-step":
            final_digest ^= digest_of_earlier(own, request)
        records += pack("Q", [action_digest, xxh3_64_intdigest(env.observe()), final_digest])
        records += b"".join(struct.pack("<d??", *step) for step in steps)
        outcomes += steps
    rewards, terminated, truncated = zip(*outcomes, strict=True)
    reply = {
        "type": "result",
        "observations": [b"".join(env.observe() for env in envs)],
        "rewards": pack("f" if FAULT == "float32 rewards" else "d", rewards),
        "terminated": bytes(terminated),
        "truncated": bytes(truncated),
        "infos": infos,
        "finals": [] if FAULT == "no finals" else finals,
        "digests": records if "digest" in granted else b"",
        "generators": generators if "replay" in granted else None,
        "fingerprints": [fingerprint(envs, i) for i, _ in generators if "fingerprint" in granted],
    }
    reply["earlier"] = tell_of_earlier(earlier, request) if earlier else None
    if FAULT == "integer rewards":
        reply["rewards"] = pack("q", [1] * len(rewards))
    if "lz4" not in granted:
        return reply, b""
    import lz4.block

    block = lz4.block.compress(reply["observations"][0], store_size=FAULT == "a size prefix")
    return {**reply, "observations": [{"lz4": len(block)}]}, block


def successes(rows, request):
    said = [[info[key] for key in request["success_keys"] if key in info] for *_, info in rows]
    return bytes(bool(values) + any(values) for values in said)


def digest_of_earlier(rows, request):
    seed = 0
    for _, _, observation, _ in rows if request.get("every_step") else ():
        seed = xxh3_64_intdigest(observation, seed)
    return xxh3_64_intdigest(successes(rows, request), seed)


def tell_of_earlier(rows, request):
    if FAULT == "lists sub-steps time first":
        rows.sort(key=lambda row: row[1])
    told = {} if FAULT == "tells no success" else {"successes": successes(rows, request)}
    if not request.get("every_step"):
        return None if FAULT == "tells success only with every_step" else told
    _, _, observations, infos = zip(*rows, strict=True)
    return {**told, "observations": [b"".join(observations)], "infos": infos}


def fingerprint(envs, i):
    state = "" if FAULT == "has one fingerprint" else repr(vars(envs[i]))
    return {"env": i, "own": {"all": xxh3_64_intdigest(state.encode())}}


def rebuild(envs, request):
    for i in {"rebuilds nothing": [], "rebuilds all": range(N)}.get(FAULT, request["envs"]):
        envs[i] = Walk(i)
    return {"type": "returned", "values": []}, b""


def read_frame(data):
    """As the msgpack request that it stands for."""
    length, seq, autoreset, quiet = struct.unpack_from("<IQ??", data, 4)
    ops, dtype = data[20 : 20 + N], data[20 + N : 24 + N].rstrip(b"\0").decode()
    end = 24 + N + N * (length or 1) * int(dtype[2])
    request = {"type": "step", "seq": seq, "autoreset": autoreset, "ops": ops, "quiet": quiet}
    request["actions"] = [{"dtype": dtype, "data": data[24 + N : end]}]
    if length:
        request |= {"type": "chunk", "length": length, "reset_if": data[end : end + N]}
        request |= {"seeds": msgpack.unpackb(data[end + N :])} if data[end + N :] else {}
    return request


SHAPES = [
    {"type": "dict", "keys": ["t", "x"], "items": [{"type": "int"}, {"type": "float"}]},
    {"type": "array", "dtype": "<f4", "shape": [2]},
]


def write_frame(result, block, first, quiet):
    infos, finals = result["infos"], {f["env"]: f["observation"]["data"] for f in result["finals"]}
    extras = {key: result[key] for key in ("generators", "fingerprints", "earlier") if result[key]}
    if first and FAULT != "announces no shape":
        extras["shapes"] = SHAPES
    if block:
        extras["observations"] = result["observations"]
    packed = msgpack.packb(extras) if extras else b""
    rows = [struct.pack("<qd", info["t"], info["x"]) for info in infos if info]
    return b"".join(
        [
            struct.pack("<IIQd8x", 0, len(packed), result["seq"], 0),
            *(result[name] for name in ("rewards", "terminated", "truncated")),
            bytes(bool(info) for info in infos),
            bytes(2 * (env in finals) for env in range(N)) + bytes(N),
            result["digests"],
            packed,
            *(rows[::-1] if FAULT == "swaps its rows" else rows),
            *finals.values(),
            b"" if quiet else block or result["observations"][0],
            bytes(FAULT == "pads its frames"),
        ]
    )


def call(envs, request):
    op, name = request["op"], request["name"]
    if name.startswith("_") and FAULT != "serves private names":
        raise ValueError("private")
    tables = [envs[i].attributes for i in request["envs"]]
    if op == "set":
        for table, value in zip(tables, request["args"], strict=True):
            table[name] = value
    values = [name in table if op == "has" else table[name] for table in tables]
    return {"type": "returned", "values": values}, b""


def answer(envs, request, granted):
    if FAULT == "refuses unknown keys" and request.keys() - KEYS:
        sys.exit("\x1b[2J\x1b]0;title\x07an unknown key")
    if FAULT == "freezes" and request["type"] == "step":
        time.sleep(3600)
    if request["type"] == "rebuild":
        return rebuild(envs, request)
    try:
        return call(envs, request) if "op" in request else advance(envs, request, granted)
    except (KeyError, ValueError) as error:
        missing = isinstance(error, KeyError)
        return {"type": "failure", "message": repr(error), "missing_attribute": missing}, b""


def prove(token, text):
    import hmac

    return hmac.digest(token, text, "sha256")


class Stop(Exception):
    pass


class Client:
    def __init__(self, envs, old_id=None):
        self.announced_in = None  # the first reply that was a frame
        self.envs, self.id, self.run, self.reply = envs, old_id or os.urandom(16), None, None

    def send(self, header, buffer=b""):
        packed = msgpack.packb(header)
        self.link.send(struct.pack("<I", len(packed)) + packed + buffer)

    def receive(self):
        data = self.link.receive()
        message = msgpack.unpackb(data[4:]) if any(data[:4]) else read_frame(data)
        if message["type"] == "stop":
            raise Stop(message["code"])
        return message

    def join(self):
        token, ours = os.environ["STEPWIRE_TOKEN"].encode(), os.urandom(16)
        self.send({"type": "hello", "versions": [1], "nonce": ours})
        theirs = self.receive()["nonce"]
        nonces = theirs + ours if FAULT == "swaps the nonces" else ours + theirs
        token = b"" if FAULT == "has no token" else token
        spaces = {"observation_space": box(2, 50), "action_space": box(1, 1)}
        if FAULT == "a malformed space":
            del spaces["action_space"]["dtype"]
        proof = prove(token, b"client" + nonces) if token else b""
        known = {"id": self.id, "run": self.run, "proof": proof, "features": FEATURES}
        known["used"] = any(hasattr(env, "t") for env in self.envs)
        self.send({"type": "join", "num_envs": N, **known, **spaces})
        welcome = self.receive()
        checks = token and FAULT != "trusts any server"
        if checks and welcome["proof"] != prove(token, b"server" + nonces):
            sys.exit("the wrong server")
        return welcome

    def serve(self):
        self.link = Link("Sec-WebSocket-Protocol: stepwire.v1")
        welcome = self.join()
        while True:
            request = self.receive()
            repeated = self.reply and self.reply[0]["seq"] == request["seq"]
            if not repeated or FAULT == "runs a request twice":
                self.reply = answer(self.envs, request, welcome["features"])
                self.reply[0]["seq"], self.run = request["seq"], welcome["run"]
            for _ in range(1 + (FAULT == "answers twice")):
                self.send_reply(request, "columns" in welcome["features"])

    def send_reply(self, request, as_frame):
        if not as_frame or self.reply[0]["type"] != "result" or FAULT == "sends no frame":
            return self.send(*self.reply)
        self.announced_in = self.announced_in or request["seq"]
        first = self.announced_in == request["seq"]
        return self.link.send(write_frame(*self.reply, first, request.get("quiet")))


def main():
    client = Client([Walk(i) for i in range(N)])
    while True:
        try:
            client.serve()
        except Stop as stop:
            code = str(stop)
            if f"fails on {code}" == FAULT:
                return 3
            if code == "wait" and FAULT != "forgets its run on wait":
                continue
            if code in ("resync", "wait") or f"rejoins on {code}" == FAULT:
                client = Client(client.envs, client.id if FAULT == "keeps its id" else None)
            else:
                return int(code == "refused" and FAULT != "succeeds when refused")
        except OSError:
            if client.run is None and FAULT == "dials once":
                return 1
            if client.run and "resume" not in FEATURES:
                return int(FAULT != "succeeds when cut off")
            if FAULT == "resumes without the run":
                client.run = None


sys.exit(main())
