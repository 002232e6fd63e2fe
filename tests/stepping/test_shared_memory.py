"""Batches that clients write into directly."""

import errno
import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from stepwire import BridgeError, BridgeServer
from stepwire._links import region
from stepwire.launch import Local
from tests.helpers.envs import Sampler
from tests.helpers.support import address, pids, until
from tests.helpers.threads import Threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shm:// needs Linux")
fcntl = pytest.importorskip("fcntl")

IMAGE = spaces.Box(0, 255, (84, 84, 4), np.uint8)
ACTIONS = np.zeros((2, 3), np.float32)
Camera = partial(Sampler, IMAGE, ends=0)


def mapping_of(array):
    """The name of the memory that holds an array."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return " ".join(line.split()[5:])
    raise LookupError


def frames(count):
    twin = Camera()
    return [twin.reset(seed=1)[0], *(twin.step(ACTIONS[1])[0] for _ in range(count))]


def test_local_hands_the_trainer_the_memory_that_its_clients_wrote(closing):
    server = closing(BridgeServer(2, launcher=Local(Camera, 2)))
    observations = server.reset(0).observations
    for frame in frames(10)[1:]:
        observations = server.step(ACTIONS).observations
        assert "memfd:stepwire" in mapping_of(observations)
        assert np.array_equal(observations[1], frame)


@pytest.mark.parametrize(
    "keep",
    [
        lambda a: a[1],
        lambda a: a.T[..., 1].T,
        lambda a: torch.from_numpy(a)[1],
        lambda a: a[1].data,
    ],
    ids=["row", "view of a view", "tensor", "memoryview"],
)
def test_whatever_the_trainer_keeps_stays_as_it_was_even_after_close(link, keep):
    with BridgeServer(2, listen=address(link), launcher=Threads(Camera, 2)) as server:
        kept = [keep(server.reset(0).observations)]
        kept += [keep(server.step(ACTIONS).observations) for _ in range(10)]
    assert np.array_equal([np.asarray(each) for each in kept], frames(10))


def test_scribbling_on_a_batch_does_not_change_what_a_masked_slot_repeats(closing):
    server = closing(BridgeServer(2, launcher=Threads(Camera), verify=True))
    server.reset(0).observations[:] = 0
    assert np.array_equal(server.step(ACTIONS, [True, False]).observations[1], frames(0)[0])


def test_without_room_for_shared_memory_the_run_goes_on(closing, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    server = closing(BridgeServer(2, launcher=Threads(Camera)))
    assert np.array_equal(server.reset(0).observations[1], frames(0)[0])
    assert "No shared memory" in caplog.text


def test_a_python_that_lacks_the_names_for_shared_memory_still_has_it(closing, monkeypatch):
    """As conda's does. tests/heavy/test_pythons.py runs that Python itself."""
    for module, prefixes in ((os, ("memfd_", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_SEAL_"))):
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)
    server = closing(BridgeServer(2, launcher=Local(Camera, 1)))
    assert "memfd:stepwire" in mapping_of(server.reset(0).observations)


def test_where_shared_memory_is_forbidden_local_uses_another_link(closing, monkeypatch):
    monkeypatch.setattr(region, "_MFD_CLOEXEC", 1 << 20)  # a flag that the kernel refuses
    server = closing(BridgeServer(2, launcher=Local(Camera, 1)))
    assert server.addresses[0].startswith("ws://127.0.0.1:")
    assert np.array_equal(server.reset(0).observations[1], frames(0)[0])
    with pytest.raises(BridgeError, match=r"no shared memory.*another address"):
        BridgeServer(1, listen=address("shm"))


TRAINER = """
import signal, sys
from stepwire import BridgeServer
from stepwire.launch import Local
from gymnasium.spaces import Box

space = Box(0, 255, (1 << 20,), "uint8")
launcher = Local("tests.helpers.envs:Sampler", env_kwargs={"observation_space": space})
server = BridgeServer(2, listen=sys.argv[1], launcher=launcher)
print(server.reset(0).observations.any(), flush=True)
signal.pause()
"""


def test_nothing_is_left_after_sigkill(spawn):
    where = address("shm")
    trainer = spawn(sys.executable, "-c", TRAINER, where, stderr=None)
    assert trainer.stdout.readline() == "True\n"
    family = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]
    mapped = {each.path for process in family for each in process.memory_maps()}
    assert not any(path.startswith("/dev/shm") for path in mapped)
    assert where[6:] in Path("/proc/net/unix").read_text()
    trainer.send_signal(signal.SIGKILL)
    assert trainer.stdout.read() == ""  # the clients hold this pipe until they exit
    until(lambda: where[6:] not in Path("/proc/net/unix").read_text())


@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="needs to become another user")
def test_another_user_gets_no_memory(closing, spawn):
    server = closing(BridgeServer(1, listen=address("shm")))
    script = """if True:
        import os, socket, sys
        os.setuid(int(sys.argv[1]))
        sock = socket.socket(socket.AF_UNIX)
        sock.connect("\\0stepwire/0/" + sys.argv[2])
        print(len(socket.recv_fds(sock, 1, 1)[1]))
    """
    name = server.addresses[0][6:]
    got = [spawn(sys.executable, "-c", script, user, name).stdout.read() for user in (0, 65534)]
    assert got == ["1\n", "0\n"]


def test_an_idle_client_goes_to_sleep(link, closing):
    server = closing(BridgeServer(2, listen=address(link), launcher=Local(Sampler, 1)))
    server.reset()
    for _ in range(200):
        server.step(ACTIONS)
    process = psutil.Process(pids(server)[0])
    until(lambda: all(process.status() == psutil.STATUS_SLEEPING for _ in range(200)))
