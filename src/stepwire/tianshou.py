"""The bridge as a Tianshou vector env, for its `Collector` and `AsyncCollector`."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

try:
    from tianshou.env import BaseVectorEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. stepwire.tianshou needs Python 3.11 and stepwire's extra 'tianshou'. "
        "Run: pip install 'tianshou>=2.0'"
    ) from None

from stepwire._numbers import check_number
from stepwire._wire.layout import Layout
from stepwire.server import Batch, BridgeServer
from stepwire.server._adapters import (
    AdapterOptions,
    Factories,
    check_slots,
    client_slots,
    closed_on_failure,
    open_server,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BridgeVectorEnv"]


class BridgeVectorEnv(BaseVectorEnv):  # type: ignore[misc]
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    With `wait_num`, a step returns once so many envs are ready. It has no `workers`.
    """

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        wait_num: int | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        self.server = opened = open_server(server, options, "disabled")
        with closed_on_failure(opened, server):
            check_number("wait_num", wait_num, 1, opened.num_envs, whole=True, optional=True)
        self.env_num, self.wait_num = opened.num_envs, wait_num or opened.num_envs
        self.is_async, self.is_closed = self.wait_num < self.env_num, False
        self.waiting_id: list[int] = []
        self._clients = {slot: slots for slots in client_slots(opened) for slot in slots}
        self._observations = Layout(opened.observation_space, "observation")
        self._actions = Layout(opened.action_space, "action")
        # Tianshou reads these of every env, even while some are stepping.
        self._known = {
            name: [copy.deepcopy(getattr(opened, name)) for _ in range(self.env_num)]
            for name in ("observation_space", "action_space", "metadata")
        }

    @property
    def ready_id(self) -> list[int]:
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    def _slots(self, id: Any) -> list[int]:
        return check_slots(self._wrap_id(id), self.env_num)

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        if key in self._known:
            return [self._known[key][slot] for slot in self._slots(id)]
        return self.server.call("get", key, slots=self._slots(id))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        slots = self._slots(id)
        self.server.call("set", key, [value] * len(slots), slots=slots)

    def seed(self, seed: Any = None) -> list[Any]:
        """Resets the envs with these seeds, and seeds the action spaces, as Tianshou's own do."""
        seeds = [seed + slot for slot in range(self.env_num)] if isinstance(seed, int) else seed
        self.server.reset(seeds)
        seeds = seeds or [None] * self.env_num
        for space, own in zip(self._known["action_space"], seeds, strict=True):
            space.seed(own)
        return [[own] for own in seeds]

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Any = None) -> Any:
        """As in Tianshou, every one of these envs gets the same `seed`."""
        slots = self._slots(env_id)
        mask = np.isin(np.arange(self.env_num), slots)
        batch = self.server.reset([seed] * self.env_num, options, mask)
        infos = np.array([batch.infos.get(slot, {}) for slot in slots])
        return self._stacked(batch, _rows(batch, slots)), infos

    def step(self, action: Any, id: Any = None) -> Any:
        """Without an `action`, it only receives."""
        if action is not None:
            self._send(action, self._slots(id))
        waiting = self.waiting_id
        if self.is_async and action is not None and len(waiting) > self.wait_num:
            batch = self.server.recv(self.wait_num)
            slots = [slot for slot in batch.slots.tolist() if slot in waiting]
        else:
            batch, slots = self.server.recv(), waiting
        self.waiting_id = [slot for slot in waiting if slot not in slots]
        rows = _rows(batch, slots)
        infos = np.array([{**batch.infos.get(slot, {}), "env_id": slot} for slot in slots])
        outcomes = batch.rewards[rows], batch.terminated[rows], batch.truncated[rows]
        return self._stacked(batch, rows), *outcomes, infos

    def _send(self, action: Any, slots: list[int]) -> None:
        """The rest of their clients' slots go with them, held still by a mask."""
        if len(action) != len(slots):
            raise ValueError(f"there are {len(action)} actions for {len(slots)} envs")
        others = sorted({other for slot in slots for other in self._clients[slot]} - set(slots))
        rows = [*range(len(slots)), *[0] * len(others)]
        mask = np.arange(len(rows)) < len(slots) if others else None
        actions = self._actions.batch([action[row] for row in rows])
        self.server.send(actions, mask, "disabled", slots=slots + others)
        self.waiting_id = self.waiting_id + slots

    def _stacked(self, batch: Batch, rows: list[int]) -> Any:
        """Tianshou wants an array with one observation for each env, even if that is a dict."""
        layout = self._observations
        if layout.plain:
            return batch.observations[rows]
        each = layout.rows(layout.split(batch.observations), len(batch.slots))
        return np.fromiter((each[row] for row in rows), object, len(rows))

    def render(self, **kwargs: Any) -> list[Any]:
        return self.server.call("call", "render", (), kwargs)

    def close(self) -> None:
        self.server.close()
        self.is_closed = True


def _rows(batch: Batch, slots: list[int]) -> list[int]:
    row_of = {slot: row for row, slot in enumerate(batch.slots.tolist())}
    return [row_of[slot] for slot in slots]
