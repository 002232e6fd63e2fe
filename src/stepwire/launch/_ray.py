"""Clients as actors on a Ray cluster."""

import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from stepwire._client.making import EnvSource
from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, LaunchSpec
from stepwire._numbers import check_number
from stepwire._progress import waiting_log
from stepwire._wording import name_slots
from stepwire.launch._environ import Environ
from stepwire.launch._remote import (
    RemoteLauncher,
    Shipment,
    SupervisedFleet,
    import_extra,
    own_requirements,
    own_sources,
)

# Ray lists these with the custom resources, but takes each as an option of its own.
_BUILT_IN = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_SLOW_START = 30.0
_CHECK_EVERY = 0.1
_connecting = threading.Lock()


class Ray(RemoteLauncher):
    """Places `clients` actors (default: as many as fit) on a running Ray cluster.

    Each reserves `resources`, such as {"CPU": 2, "GPU": 0.25}, and runs in `runtime_env`. The
    cluster is the one that `ray.init` has joined, or else the one that `address="auto"` finds.
    """

    def __init__(
        self,
        env: EnvSource,
        clients: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        environ: Environ = None,
        resources: Mapping[str, float] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        trainer_host: str | None = None,
    ) -> None:
        super().__init__(env, clients, env_kwargs, trainer_host, environ)
        self._resources = {"CPU": 1.0, **(resources or {})}
        for name, amount in self._resources.items():
            check_number(f"resources[{name!r}]", amount, 0)
            for usual, option in _BUILT_IN.items():
                if name != usual and str(name).lower() in (usual.lower(), option):
                    raise ValueError(f"resources has {name!r}, which Ray calls {usual!r}")
        self._runtime_env = dict(runtime_env or {})
        self._has_environ = bool(environ)
        import_extra("ray")

    def _own_host(self) -> str:
        return str(_connected().util.get_node_ip_address())

    def start(self, plan: LaunchSpec) -> Fleet:
        ray = _connected()
        self._check_reach(ray, plan)
        jobs = self._packed_jobs(plan, self._clients or self._room(ray))
        custom = dict(self._resources)
        options: dict[str, Any] = {
            option: custom.pop(name) for name, option in _BUILT_IN.items() if name in custom
        }
        options |= {
            "resources": custom,
            "runtime_env": self._runtime_env,
            "scheduling_strategy": "SPREAD",  # so that one node's loss costs few envs
        }
        try:
            actors = ray.remote(**options)(_actor_class())
        except (TypeError, ValueError) as error:
            raise ValueError(f"Ray refuses these resources or this runtime_env: {error}") from None
        sources = ray.put(own_sources())
        return SupervisedFleet(partial(self._supervise, ray, actors, sources, jobs), list(jobs))

    def _check_reach(self, ray: Any, plan: LaunchSpec) -> None:
        if self._trainer_host:
            return
        address = self._address(plan)
        hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if address.is_local and (others := hosts - {self._own_host()}):
            raise ValueError(
                f"Ray's node {min(others)} cannot reach {address}. Leave listen out, or give it "
                "an address that other machines can reach."
            )

    def _room(self, ray: Any) -> int:
        """How many clients fit now. At least one: the cluster may grow."""
        needs = {name: amount for name, amount in self._resources.items() if amount} or {"CPU": 1}

        def fit(resources: Mapping[str, float]) -> int:
            return min(int(resources.get(name, 0) / needs[name] + 1e-6) for name in needs)

        by_node = sum(fit(node["Resources"]) for node in ray.nodes() if node["Alive"])
        return max(1, min(by_node, fit(ray.available_resources())))

    def _supervise(
        self,
        ray: Any,
        actors: Any,
        sources: Any,
        jobs: Mapping[range, Shipment],
        slots: range,
        dismissed: threading.Event,
    ) -> str:
        # After a shutdown, any call to Ray would start a new cluster on this machine.
        if not ray.is_initialized():
            return "Ray has been shut down"
        packed, environ = jobs[slots]
        if self._has_environ:  # only then, since Ray must start a new worker for it
            variables = {**self._runtime_env.get("env_vars", {}), **environ}
            actors = actors.options(runtime_env={**self._runtime_env, "env_vars": variables})
        actor = actors.remote()
        try:
            placed = actor.__ray_ready__.remote().future()
            if not _await(placed, dismissed, _SLOW_START) and not dismissed.is_set():
                waiting_log.warning(
                    "Ray has not started the client of %s in %g s. It waits for a node with %s "
                    "free, and for its runtime_env.",
                    *(name_slots(slots), _SLOW_START, self._resources),
                )
            if not _await(placed, dismissed):
                return ""
            placed.result()
            if not ray.is_initialized():
                return "Ray has been shut down"
            served = actor.serve.remote(sources, packed, environ).future()
            return str(served.result()) if _await(served, dismissed) else ""
        except ray.exceptions.RayError as error:
            return f"Ray reports: {error}"
        finally:
            if ray.is_initialized():
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.kill(actor)


def _connected() -> Any:
    ray = import_extra("ray")
    with _connecting:
        if not ray.is_initialized():
            try:
                ray.init(address="auto")
            except ConnectionError:
                raise BridgeError(
                    "No Ray cluster was found. Start one with `ray start --head`, set "
                    "RAY_ADDRESS, or call ray.init() first."
                ) from None
    return ray


def _await(future: Future[Any], dismissed: threading.Event, patience: float = float("inf")) -> bool:
    deadline = time.monotonic() + patience
    while not future.done() and not dismissed.is_set() and time.monotonic() < deadline:
        wait([future], _CHECK_EVERY)
    return future.done()


def _actor_class() -> type:
    """Defined in a function, it is pickled by value, so a node needs no stepwire to load it."""
    import importlib.abc
    import importlib.util
    import os
    import sys

    needs = own_requirements() or ["..."]

    class TrainersCopy(importlib.abc.SourceLoader):
        """Imports from memory, since files would stay behind when an actor is killed."""

        def __init__(self, sources: Mapping[str, bytes]) -> None:
            self.sources = {f"(trainer)/{path}": text for path, text in sources.items()}

        def get_filename(self, fullname: str | None = None) -> str:
            stem = "(trainer)/" + str(fullname).replace(".", "/")
            return f"{stem}.py" if f"{stem}.py" in self.sources else f"{stem}/__init__.py"

        def get_data(self, path: str) -> bytes:
            return self.sources[path]

        def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
            known = self.get_filename(name) in self.sources
            return importlib.util.spec_from_loader(name, self) if known else None

    class StepwireClient:
        def serve(
            self, sources: Mapping[str, bytes], packed: bytes, environ: Mapping[str, str]
        ) -> str:
            os.environ.update(environ)  # also over what Ray sets, such as CUDA_VISIBLE_DEVICES
            sys.meta_path.insert(0, TrainersCopy(sources))
            try:
                # The links' libraries are otherwise imported too late for this message.
                for module in ("stepwire._links.zeromq", "stepwire._links.websocket"):
                    importlib.import_module(module)
                from stepwire.launch._jobs import run_packed
            except ImportError as error:
                return (
                    f"its Ray node lacks a package ({error}). Install stepwire's dependencies "
                    f"there, or pass runtime_env={ {'pip': needs} }"
                )
            return run_packed(packed)

    return StepwireClient
