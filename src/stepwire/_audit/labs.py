"""Gives each run of an audit a process in which no env has been."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stepwire._audit.lab.hosting import Host
from stepwire._audit.lab.running import Lab, NotPossible, Setting, Subject
from stepwire._errors import ClientLost, RemoteError
from stepwire.launch import Local
from stepwire.launch._trainer_state.generators import keeping_generators
from stepwire.server import BridgeServer

# Most runs have the first hash seed. Their processes are started together, which is quicker.
_AT_ONCE = 4


class Crashed(Exception):
    """The env has ended its process."""


class _RemoteLab:
    """It has the methods of `Lab`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if isinstance(result := self._call("ask", method, *arguments), NotPossible):
            raise result
        return result


class Labs:
    """It owns the folder of the recorded run, and the servers whose clients wait to be labs."""

    def __init__(self, subject: Subject, has_script: bool) -> None:
        """With `has_script`, this process may have set something up for the env."""
        self._subject, self.has_script = subject, has_script
        self._folder = tempfile.TemporaryDirectory(prefix="stepwire-audit-")
        self._waiting: dict[tuple[int, bool], tuple[BridgeServer, int]] = {}  # with the next slot
        self._has_had_one = False

    def close(self) -> None:
        with self._folder:
            for server, _ in self._waiting.values():
                server.close(terminate=True)

    @contextlib.contextmanager
    def open(self, setting: Setting) -> Iterator[Lab]:
        """Only one env is open at a time, in case it takes a port or a licence."""
        with (self._here if setting.is_callers else self._elsewhere)(setting) as lab:
            try:
                yield lab
            except NotPossible:
                with contextlib.suppress(NotPossible):
                    lab.close()
                raise
            lab.close()

    @contextlib.contextmanager
    def _here(self, setting: Setting) -> Iterator[Lab]:
        lab = Lab(self._subject, setting, self._folder.name)
        with keeping_generators(), contextlib.closing(lab):
            yield lab

    @contextlib.contextmanager
    def _elsewhere(self, setting: Setting) -> Iterator[Any]:
        kind = setting.hash_seed, setting.module_values and self.has_script
        server, slot = self._waiting.pop(kind) if kind in self._waiting else (self._start(*kind), 0)

        def call(method: str, *arguments: Any) -> Any:
            return server.call("call", method, arguments, slots=[slot])[0]

        is_intact = False
        try:
            server.wait()
            try:
                call("set_up", setting, not self._has_had_one)
                self._has_had_one = True
                yield _RemoteLab(call)
            except (ClientLost, RemoteError) as error:
                # Without the client's name, and the advice that is for a trainer.
                how = str(error).partition(": ")[2].partition(" To go on after a loss")[0]
                raise Crashed(how[:1].upper() + how[1:]) from None
            is_intact = True
        finally:
            if is_intact and slot + 1 < server.num_envs:
                self._waiting[kind] = server, slot + 1
            else:
                server.close(terminate=True)  # its envs have been closed, or cannot be

    def _start(self, hash_seed: int, module_values: bool) -> BridgeServer:
        is_usual = (hash_seed, module_values) == (Setting.hash_seed, self.has_script)
        hosts = [partial(Host, self._subject, self._folder.name)] * (_AT_ONCE if is_usual else 1)
        launcher = Local(hosts, environ={"PYTHONHASHSEED": hash_seed}, module_values=module_values)
        return BridgeServer(launcher=launcher, episode_log=False, timeout=None)
