"""What stock RLinf needs to run on one machine with no accelerator. None of it concerns stepwire.

`train.py` applies it when torch finds no accelerator. RLinf's workers load it through
RLINF_EXT_MODULE, which names one module only, so it hands on to the module it displaced.
"""

import functools
import importlib
import os
from pathlib import Path

import ray

_NEXT = "CPU_SHIM_NEXT_EXT_MODULE"


class CpuPlatform:
    """Stands where RLinf expects `torch.cuda`."""

    @staticmethod
    def is_available() -> bool:
        return False

    @staticmethod
    def current_device() -> str:
        return "cpu"

    @staticmethod
    def _nothing(*args: object, **kwargs: object) -> None:
        pass

    is_initialized = is_available
    set_device = synchronize = empty_cache = ipc_collect = _nothing


def install() -> None:
    """Call in the driver, before RLinf starts Ray."""
    # A machine that runs on its CPU has no cycles for the dashboard, and no other nodes.
    ray.init = functools.partial(ray.init, include_dashboard=False, _node_ip_address="127.0.0.1")
    register()
    os.environ[_NEXT] = os.environ.get("RLINF_EXT_MODULE", "")
    os.environ["RLINF_EXT_MODULE"] = __name__
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Ray runs its workers at a low priority, at which anything else on these cores starves them.
    os.environ.setdefault("RAY_worker_niceness", "0")


def register() -> None:
    """RLinf calls this in each worker."""
    from rlinf.scheduler import Worker
    from rlinf.scheduler.cluster import cluster
    from rlinf.scheduler.hardware import AcceleratorUtil

    AcceleratorUtil.get_torch_platform = staticmethod(lambda _: CpuPlatform)
    AcceleratorUtil.get_device_type = staticmethod(lambda _: "cpu")
    # The worker that is being built has already copied both to itself. A property outranks its
    # copies, but RLinf also reads them from the class, so this descriptor answers for both.
    Worker.torch_platform = _Fixed(CpuPlatform)
    Worker.torch_device_type = _Fixed("cpu")

    # These ask the dashboard. The first is "is this worker alive", the second "what is left to
    # kill after a failure", and Ray's own shutdown sees to that.
    Worker.check_worker_alive = staticmethod(lambda name: True)
    cluster.list_actors = lambda **_: []

    if os.environ.get(_NEXT):
        importlib.import_module(os.environ[_NEXT]).register()


class _Fixed:
    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type) -> object:
        return self._value

    def __set__(self, instance: object, value: object) -> None:
        pass
