"""What many tests share."""

import os
import secrets
import socket
import sys
from pathlib import Path
from time import monotonic, sleep

import numpy as np

ROOT = Path(__file__).parents[2]
ONE_FILE_CLIENT = ROOT / "clients/python/stepwire_client.py"
STEPWIRE = [sys.executable, "-m", "stepwire"]
LINKS = ["shm", "tcp", "ws"] if sys.platform == "linux" else ["tcp", "ws"]


# Begins a script whose whole output is compared. These notices come only on a busy machine.
NO_WAIT_NOTICES = "import logging; logging.getLogger('stepwire.waiting').setLevel('ERROR')\n"


def address(link):
    """A free address to listen on. The port is in `server.addresses`."""
    return f"shm://test-{secrets.token_hex(6)}" if link == "shm" else f"{link}://127.0.0.1:0"


def reserved_port(closing):
    """Nobody listens there, and no other test is given it, but a server may take it."""
    sock = closing(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    port = sock.getsockname()[1]
    if sys.platform != "linux":  # where it would keep the server out too
        sock.close()
    return port


def reserved_address(closing, link="ws"):
    """For what must know the address before anything listens on it."""
    return address(link) if link == "shm" else f"{link}://127.0.0.1:{reserved_port(closing)}"


def until(condition, timeout=30):
    """Wait for what gives no signal, such as another process's state. Returns the condition."""
    deadline = monotonic() + timeout
    while not (value := condition()):
        assert monotonic() < deadline, "the condition never came true"
        sleep(0.005)
    return value


def pids(server):
    """Of its native clients, in slot order."""
    return [client["pid"] for client in server.status()["clients"]]


def log_rows(path):
    """An episode log as (step, slot, episode, return, length) tuples."""
    header, *lines = Path(path).read_text().splitlines()
    assert header == "step,slot,episode,return,length"
    kinds = int, int, int, float, int
    return [tuple(k(v) for k, v in zip(kinds, line.split(","), strict=True)) for line in lines]


def warnings_in(caplog):
    """The logged messages, but for notices of a wait, which depend on how busy the machine is."""
    return [each.getMessage() for each in caplog.records if each.name == "stepwire"]


def weights(model):
    """An SB3 model's parameters, as bytes."""
    return b"".join(value.numpy().tobytes() for value in model.policy.state_dict().values())


def assert_same(ours, theirs, where="value"):
    """Equal in type, dtype, shape, key order and every bit."""
    assert type(ours) is type(theirs), f"{where}: {ours!r} and {theirs!r} differ in type"
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), f"{where}: keys {list(ours)} and {list(theirs)}"
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, (np.ndarray, np.generic)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{where}: {ours!r}"
        if ours.dtype == object:
            assert_same(ours.tolist(), theirs.tolist(), where)
        else:
            assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours!r} != {theirs!r}"
    elif isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs), f"{where}: lengths {len(ours)} and {len(theirs)}"
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(ours, float):
        assert ours.hex() == theirs.hex(), f"{where}: {ours!r} != {theirs!r}"
    else:
        assert ours == theirs, f"{where}: {ours!r} != {theirs!r}"


def without_wait_notices(script):
    """Begin that file with NO_WAIT_NOTICES, and return the command that runs it."""
    script = Path(script)
    script.write_text(NO_WAIT_NOTICES + script.read_text())
    return sys.executable, script


def client_environment(**extra):
    """For a process that must import `tests.helpers.envs`."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}
