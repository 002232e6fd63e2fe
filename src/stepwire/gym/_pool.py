"""The bridge with EnvPool's interface: batches of whichever envs are ready first."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from stepwire import _compat
from stepwire._numbers import check_number
from stepwire._opening import Factories, client_slots, closed_on_failure, open_server
from stepwire._options import AdapterOptions
from stepwire._slot_arguments import check_slots
from stepwire._wire.layout import Layout
from stepwire.server import Batch, BridgeServer, interruptible_step

if TYPE_CHECKING:
    from typing_extensions import Unpack

Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class BridgePool:
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    As in EnvPool, the spaces are one env's, and `seed` is for the first reset. Under NextStep, the
    step that resets an env ignores its action, and gives the reward 0. The envs' own infos are
    batched as by a Gymnasium vector env.
    """

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        *,
        batch_size: int | None = None,
        seed: Any = None,
        autoreset_mode: Any = "NextStep",
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        check_number("batch_size", batch_size, 0, whole=True, optional=True)
        self._mode: Any = _compat.mode_name(autoreset_mode)
        self.server = opened = open_server(server, options, self._mode)
        self.num_envs, self.batch_size = opened.num_envs, int(batch_size or opened.num_envs)
        with closed_on_failure(opened, server):
            self._check_batch_size()
        spaces = copy.deepcopy((opened.observation_space, opened.action_space))
        self.observation_space, self.action_space = spaces
        self.single_observation_space, self.single_action_space = spaces
        self.is_async = self.batch_size < self.num_envs
        self._seed = seed

    def _check_batch_size(self) -> None:
        sizes = sorted({len(slots) for slots in client_slots(self.server)})
        if self.batch_size > self.num_envs:
            raise ValueError(f"batch_size must be at most num_envs, which is {self.num_envs}")
        if self.batch_size < self.num_envs and (sizes[1:] or self.batch_size % sizes[0]):
            raise ValueError(
                f"A client's envs travel together, so batches of {self.batch_size} need clients of "
                f"one size that divides it. These have {' or '.join(map(str, sizes))} envs each. "
                f"With Local, pass clients={self.num_envs}."
            )

    def __len__(self) -> int:
        return self.num_envs

    def __enter__(self) -> "BridgePool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @interruptible_step
    def async_reset(self, seed: Any = None, options: Any = None) -> None:
        """Start a reset of all envs. `recv` gives their first observations."""
        self.server.send_reset(self._seed if seed is None else seed, options)
        self._seed = None

    @interruptible_step
    def reset(
        self, env_id: Any = None, *, seed: Any = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `env_id`, and wait for them."""
        if env_id is None:
            self.async_reset(seed, options)
            batch = self.server.recv()
            return batch.observations, self._infos(batch)
        slots = check_slots(env_id, self.num_envs)
        mask = np.isin(np.arange(self.num_envs), slots)
        batch = self.server.reset(self._seed if seed is None else seed, options, mask)
        self._seed = None
        rows, layout = np.searchsorted(batch.slots, slots), Layout(self.observation_space, "")
        columns = [
            column[rows] if leaf.fixed else tuple(column[row] for row in rows)
            for leaf, column in zip(layout.leaves, layout.split(batch.observations), strict=True)
        ]
        return layout.join(columns), batch.vector_infos(slots) | self._own_infos(slots)

    @interruptible_step
    def send(self, action: Any, env_id: Any = None) -> None:
        """`action` has a row for each of `env_id`, or else for every env."""
        self.server.send(action, None, self._mode, slots=env_id)

    @interruptible_step
    def recv(self) -> Step:
        """`batch_size` rows, whose envs are in `info["env_id"]`."""
        batch = self.server.recv(self.batch_size if self.is_async else None)
        rewards = batch.rewards.astype(np.float32)
        return batch.observations, rewards, batch.terminated, batch.truncated, self._infos(batch)

    @interruptible_step
    def step(self, action: Any, env_id: Any = None) -> Step:
        self.send(action, env_id)
        return self.recv()

    def _infos(self, batch: Batch) -> dict[str, Any]:
        return batch.vector_infos() | self._own_infos(batch.slots)

    def _own_infos(self, slots: Any) -> dict[str, Any]:
        elapsed = self.server.episode_lengths[slots].astype(np.int32)
        return {"env_id": np.array(slots, np.int32), "elapsed_step": elapsed}

    def close(self) -> None:
        self.server.close()
