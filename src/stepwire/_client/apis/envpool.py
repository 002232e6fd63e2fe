"""Where EnvPool departs from Gymnasium's vector API."""

from typing import Any

import numpy as np

from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.layers import wrappers_of
from stepwire._compat import VectorWrapper

# These say how a pool is run, and not what happens in any env of it.
_OF_THE_POOL = {"num_envs", "batch_size", "num_threads", "thread_affinity_offset", "base_path"}


def is_pool(env: Any) -> bool:
    return "envpool.EnvPoolMixin" in class_names(env)


def origins(pool: Any) -> list[Any]:
    """For each env, all that decides its episodes besides the actions. No reset changes that."""
    task = {key: value for key, value in pool.config.items() if key not in _OF_THE_POOL}
    first, listed = task.pop("seed"), task.pop("env_seed", None)
    seeds = listed or range(first, first + pool.config["num_envs"])
    return [(type(pool).__name__, task, seed) for seed in seeds]


def render_all(env: Any) -> Any:
    """`env.render()`, but a pool draws only one env unless it is given their ids."""
    *wrappers, pool = wrappers_of(env)
    own_renders = (type(each).render is not VectorWrapper.render for each in wrappers)
    if is_pool(pool) and pool.render_mode == "rgb_array" and not any(own_renders):
        return pool.render(env_ids=np.arange(pool.num_envs))
    return env.render()
