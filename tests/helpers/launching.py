"""What the launchers' fast and heavy tests share."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.helpers.envs import Troubled
from tests.helpers.support import until


class Holder(Troubled):
    """Tells of its process, starts others, and leaves a file in `folder` when it is closed."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = folder

    def getenv(self, name):
        return os.environ.get(name)

    def start_helper(self):
        self.helper = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
        return self.helper.pid

    def ignore_sigterm(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def close(self):
        if self.folder:
            Path(self.folder, f"closed {os.getpid()}").touch()


TRAINER = """
import signal
from stepwire import BridgeServer
from stepwire.launch import Local, OpenSandbox, Ray
from tests.helpers.launching import Holder

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
server = BridgeServer(2, launcher={launcher})
print("processes", *server.call("get", "pid"), *server.call("call", "start_helper"), flush=True)
server.reset()
server.call("set", "trouble", [{stuck!r}], slots=[1])
server.step([[0.0], [0.0]])
"""


def started_by(spawn, launcher, stuck, **variables):
    """A trainer that waits for a stuck env, and the ids of its clients and of their helpers."""
    program = TRAINER.format(launcher=launcher, stuck=str(stuck))
    trainer, output = spawn(sys.executable, "-c", program, **variables), ""
    while not (line := trainer.stdout.readline()).startswith("processes"):
        output += line
        assert line, output
    until(stuck.exists)
    return trainer, [int(word) for word in line.split()[1:]]


def gone(pids):
    import psutil

    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(lives, pids))


def certificate(path, host):
    """Write a self-signed certificate and its key to one file."""
    subject = "-subj", f"/CN={host}", "-addext", f"subjectAltName=DNS:{host}"
    key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"
    path.write_bytes(subprocess.check_output(["openssl", "req", "-x509", *subject, *key]))
    return path
