"""Divides a run's slots among clients, whatever starts them."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import gymnasium

from stepwire._client.making import EnvSource
from stepwire._client.run import run_client
from stepwire._errors import check_number
from stepwire._launcher import Launcher, Plan
from stepwire._links.address import Address


@dataclass(frozen=True)
class Job:
    """One client's work. It can be cloudpickled."""

    env: EnvSource
    slots: range
    options: dict[str, Any] = field(repr=False)  # run_client's, the token among them
    spec: Any = None  # for an id that the trainer's own code may have registered

    def run(self) -> None:
        if self.spec is not None:
            gymnasium.registry.setdefault(self.spec.id, self.spec)
        run_client(self.env, len(self.slots), first_slot=self.slots.start, **self.options)


class EnvLauncher(Launcher):
    def __init__(self, env: EnvSource, clients: int | None, env_kwargs: Mapping[str, Any] | None):
        check_number("clients", clients, 1, whole=True, optional=True)
        if not isinstance(env, str) and not callable(env):
            if not isinstance(env, Sequence) or not env or not all(map(callable, env)):
                raise TypeError(
                    "env must be a Gymnasium id, 'module:factory', a callable that makes an env, "
                    f"or a list of such callables, not a {type(env).__name__}"
                )
            self.num_envs = len(env)
        self._env, self._clients, self._env_kwargs = env, clients, dict(env_kwargs or {})

    def _jobs(self, plan: Plan, address: Address, default_clients: int) -> list[Job]:
        """Jobs in slot order, as even in size as they can be, that dial `address`."""
        total = plan.num_envs
        clients = self._clients or min(default_clients, total)
        if clients > total:
            raise ValueError(f"{clients} clients cannot share {total} envs; lower clients")
        if self.num_envs not in (None, total):
            raise ValueError(f"the launcher has {self.num_envs} factories, but num_envs is {total}")
        options = {
            "connect": str(address),
            "env_kwargs": self._env_kwargs,
            "token": plan.token,
            "keepalive": plan.keepalive,
            "connect_timeout": max(plan.reconnect_timeout, 10.0),
            "reconnect_timeout": plan.reconnect_timeout,
            "tls_ca": plan.tls_cert if address.scheme == "wss" else None,
            "curve_key": plan.curve_key if address.scheme == "tcp" else None,
        }
        env, spec = _portable(self._env)
        edges = [-(-total * index // clients) for index in range(clients + 1)]
        return [
            Job(env[start:stop] if self.num_envs else env, range(start, stop), options, spec)
            for start, stop in pairwise(edges)
        ]


def _portable(env: Any) -> tuple[Any, Any]:
    """A client has another `__main__`, so what is named in ours is sent by value."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if spec is not None:
        spec = replace(spec, entry_point=_by_value(spec.entry_point), vector_entry_point=None)
    return _by_value(env), spec


def _by_value(name: Any) -> Any:
    if isinstance(name, str) and name.startswith("__main__:"):
        return getattr(importlib.import_module("__main__"), name.partition(":")[2], name)
    return name
