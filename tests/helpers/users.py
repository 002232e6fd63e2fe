"""Processes of other users of this machine, which takes root and Linux."""

import contextlib
import importlib
import multiprocessing
import os
import sys

import pytest

from stepwire import BridgeError, BridgeServer
from tests.helpers.support import address

ROOT_USER, ALICE, MALLORY = 0, 61001, 61002
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="it acts as other users of Linux"
)
# What stepwire imports late. Another user may be unable to read where Python is installed.
_LATE = "encodings.idna stepwire._links.websocket stepwire._links.zeromq stepwire._cli.status"


class User:
    """A fork that runs `work(tell, *arguments)` as that user. `hear` gives what it tells, in turn,
    and last what it returns, or its error as text."""

    def __init__(self, uid, work, *arguments, **options):
        for name in _LATE.split():
            importlib.import_module(name)
        self._pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                os.setgid(uid), os.setuid(uid)
                theirs.send(work(theirs.send, *arguments, **options))
            except BaseException as error:
                theirs.send(f"{type(error).__name__}: {error}")
            finally:
                os._exit(0)
        theirs.close()

    def hear(self):
        assert self._pipe.poll(30)
        return self._pipe.recv()

    def close(self):
        os.kill(self._pid, 9)
        os.waitpid(self._pid, 0)
        self._pipe.close()


def train(tell, listen=None, **options):
    """Tells its address, and then the observations of one reset."""
    with BridgeServer(1, listen=listen or address("ws"), timeout=30, **options) as server:
        tell(server.addresses[0])
        with contextlib.suppress(BridgeError):
            return server.reset().observations.tolist()
