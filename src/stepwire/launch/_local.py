"""Clients as processes on this machine."""

import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepwire._client.making import EnvSource
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._links.region import can_share_memory
from stepwire._processes import cores
from stepwire.launch._env_launcher import EnvLauncher
from stepwire.launch._environ import Environ
from stepwire.launch._local_clients.local_fleet import ForksOfTrainer, FreshClients

log = logging.getLogger("stepwire")

# A longer list of factories shares processes, or it might not fit in memory.
_MOST_WITH_A_PROCESS_EACH = 64
_START_METHODS = ("spawn", "forkserver", *["fork"] * hasattr(os, "fork"))


class Local(EnvLauncher):
    """Starts `clients` processes that share the slots in order.

    By default a list of up to 64 factories gets a process each, and anything else one per core.
    `environ` holds more variables for them, as for `Command`.
    With `pickle`, values and spaces that have no form on the wire are pickled.
    They are forks of a fresh interpreter, or with `start_method="fork"` of this process.
    Without `module_values`, what the script has set in modules stays here.

    The clients dial the trainer's first address. By default that is shm://, or ws:// on loopback
    where the system or a sandbox has no shared memory. Clients that differ in `environ` have a
    template each, because libraries read variables as they are imported.
    """

    def __init__(
        self,
        env: EnvSource,
        clients: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        environ: Environ = None,
        pickle: bool = True,
        start_method: str | None = None,
        module_values: bool = True,
    ) -> None:
        super().__init__(env, clients, env_kwargs, environ)
        for name, value in (("pickle", pickle), ("module_values", module_values)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if start_method not in (None, *_START_METHODS):
            raise ValueError(
                f"the start method must be one of {', '.join(_START_METHODS)} on this system, or "
                f"None, not {start_method!r}"
            )
        if start_method == "fork" and not module_values:
            raise ValueError("a fork has all module values, so module_values cannot be False")
        self.trusts_clients = pickle
        self._forks, self._module_values = start_method == "fork", module_values

    def default_listen(self) -> str:
        return f"shm://{secrets.token_hex(8)}" if can_share_memory() else "ws://127.0.0.1:0"

    def start(self, plan: LaunchSpec) -> Fleet:
        usable, listed = cores.usable_cores(), self.num_envs or 0
        default = listed if 0 < listed <= _MOST_WITH_A_PROCESS_EACH else usable
        address = plan.addresses[0].reachable()
        jobs = self._jobs(plan, address, default)
        if address.is_local:  # where nobody can come between the two
            jobs = [replace(job, secret=plan.secret) for job in jobs]
        if self._clients is None and len(jobs) < listed:
            log.warning(
                "The %d factories share %d processes, since more than %d might not fit in memory. "
                "For a process each, pass clients=%d to Local.",
                *(listed, len(jobs), _MOST_WITH_A_PROCESS_EACH, listed),
            )
        # Without limits every client starts a thread for every core. But the number of threads
        # changes the last bits of a large sum, so the stock vector envs' form gets none, as there.
        limits = {}
        chosen = set(os.environ).union(*(job.environ for job in jobs))
        if len(jobs) != listed and chosen.isdisjoint(cores.THREAD_LIMITS):
            limits = dict.fromkeys(cores.THREAD_LIMITS, str(max(1, usable // len(jobs))))
        if self._forks:
            return ForksOfTrainer(jobs, limits)
        return FreshClients(jobs, limits, self._module_values)
