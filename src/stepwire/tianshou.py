"""The bridge as a Tianshou vector env, for its `Collector` and `AsyncCollector`."""

import copy
from functools import partial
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
from stepwire._opening import Factories, client_slots, closed_on_failure, open_server
from stepwire._options import AdapterOptions
from stepwire._slot_arguments import check_slots
from stepwire._wire import turns
from stepwire._wire.actions import batch_rows
from stepwire._wire.layout import Layout
from stepwire._wire.resets import as_given
from stepwire.server import Batch, BridgeServer, interruptible_step

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BridgeVectorEnv"]

_AFTER_WAIT_NUM = "timeout", "share_memory", "context"  # SubprocVectorEnv's, in its order


class BridgeVectorEnv(BaseVectorEnv):  # type: ignore[misc]
    """Takes a `BridgeServer`, its options or a list of factories, and waits for all slots.

    With `wait_num`, a step returns once so many envs are ready. It has no `workers`.

    With Tianshou's `PettingZooEnv`, observations have `agent_id`, `obs` and `mask`, and rewards a
    column for each agent. A wrong number of actions is a ValueError, not an AssertionError.
    Tianshou 2.1's `AsyncCollector` stores actions as floats, with any vector env.
    """

    def __init__(
        self,
        server: BridgeServer | int | Factories | None = None,
        wait_num: int | None = None,
        *in_order: Any,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        if len(in_order) > len(_AFTER_WAIT_NUM):
            raise TypeError(f"After wait_num come at most {', '.join(_AFTER_WAIT_NUM)}.")
        chosen = dict(**dict(zip(_AFTER_WAIT_NUM, in_order, strict=False)), **options)
        chosen.pop("share_memory", None)  # the bridge does so whenever it can
        self.server = opened = open_server(server, chosen, "disabled")
        self._turn_based = opened.observation_space == turns.SPACE
        with closed_on_failure(opened, server):
            check_number("wait_num", wait_num, 1, opened.num_envs, whole=True, optional=True)
            own_spaces = opened.call("get", turns.OWN_SPACE) if self._turn_based else None
        self.env_num, self.wait_num = opened.num_envs, wait_num or opened.num_envs
        self.is_async, self.is_closed = self.wait_num < self.env_num, False
        self.timeout = None  # in Tianshou's sense: no step returns early with fewer envs
        self._waiting: list[int] = []
        self._clients = {slot: slots for slots in client_slots(opened) for slot in slots}
        self._observations = Layout(opened.observation_space, "observation")
        self._actions = Layout(opened.action_space, "action")
        # Tianshou reads these of every env, even while some are stepping.
        self._known = {
            name: [copy.deepcopy(getattr(opened, name)) for _ in range(self.env_num)]
            for name in ("observation_space", "action_space", "metadata")
        }
        if own_spaces:
            self._known["observation_space"] = own_spaces

    @property
    def waiting_id(self) -> list[int]:
        self._forget_abandoned_steps()
        return self._waiting

    def _forget_abandoned_steps(self) -> None:
        if self.server.abandoned:
            self._waiting = []

    @property
    def ready_id(self) -> list[int]:
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    def _slots(self, id: Any) -> list[int]:
        self._assert_is_not_closed()
        self._forget_abandoned_steps()  # before a reset or a call makes the server forget them
        return check_slots(self._wrap_id(id), self.env_num)

    def _ready_slots(self, id: Any) -> list[int]:
        slots = self._slots(id)
        if self.is_async:
            self._assert_id(slots)
        return slots

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        if key in self._known:
            return [self._known[key][slot] for slot in self._slots(id)]
        return self.server.call("get", key, slots=self._ready_slots(id))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        slots = self._ready_slots(id)
        self.server.call("set", key, [value] * len(slots), slots=slots, layer="innermost")

    @interruptible_step
    def seed(self, seed: Any = None) -> list[Any]:
        """Seeds the action spaces, and calls the envs' `seed`, or resets them if they have none."""
        slots = self._slots(None)
        seeds = [seed + slot for slot in slots] if isinstance(seed, int) else seed
        seeds = [None] * self.env_num if seeds is None else list(seeds)
        for space, own in zip(self._known["action_space"], seeds, strict=True):
            space.seed(own)
        call = partial(self.server.call, layer="outermost")
        can_tell = self.server.supports("layers")
        has_method = call("has", "seed") if can_tell else [False] * self.env_num
        if not all(has_method):
            self.server.reset(seeds, as_given({"seed": None}), np.logical_not(has_method))
        return [
            call("call", "seed", [own], slots=[slot])[0] if has_method[slot] else [own]
            for slot, own in enumerate(seeds)
        ]

    @interruptible_step
    def reset(self, env_id: Any = None, **kwargs: Any) -> Any:
        """As in Tianshou, every one of these envs gets just these keywords, so the same `seed`."""
        slots = self._ready_slots(env_id)
        mask = np.isin(np.arange(self.env_num), slots)
        batch = self.server.reset([kwargs.get("seed")] * self.env_num, as_given(kwargs), mask)
        infos = np.array([batch.infos.get(slot, {}) for slot in slots])
        return self._shown(batch, _rows(batch, slots))[0], infos

    @interruptible_step
    def step(self, action: Any, id: Any = None) -> Any:
        """Without an `action`, it only receives."""
        self._assert_is_not_closed()
        if action is not None:
            self._send(action, self._ready_slots(id))
        elif not self.is_async:
            raise ValueError("only with wait_num can a step go without an action")
        waiting = self.waiting_id
        self._waiting = []  # after an env's error, no step is in flight
        if self.is_async and action is not None and len(waiting) > self.wait_num:
            batch = self.server.recv(self.wait_num)
            slots = [slot for slot in batch.slots.tolist() if slot in waiting]
        else:
            batch, slots = self.server.recv(), waiting
        self._waiting = [slot for slot in waiting if slot not in slots]
        rows = _rows(batch, slots)
        infos = np.array([{**batch.infos.get(slot, {}), "env_id": slot} for slot in slots])
        return *self._shown(batch, rows), batch.terminated[rows], batch.truncated[rows], infos

    def _send(self, action: Any, slots: list[int]) -> None:
        """The rest of their clients' slots go with them, held still by a mask."""
        if len(action) != len(slots):
            raise ValueError(f"there are {len(action)} actions for {len(slots)} envs")
        others = sorted({other for slot in slots for other in self._clients[slot]} - set(slots))
        rows = [*range(len(slots)), *[0] * len(others)]
        mask = np.arange(len(rows)) < len(slots) if others else None
        if self._actions.plain and isinstance(action, np.ndarray) and action.dtype != object:
            actions = action[rows]
        else:
            actions = batch_rows(self._actions, [action[row] for row in rows])
        self.server.send(actions, mask, "disabled", slots=slots + others)
        self._waiting = self.waiting_id + slots

    def _shown(self, batch: Batch, rows: list[int]) -> tuple[Any, Any]:
        """The rows' observations and rewards. Tianshou wants arrays of both, even of dicts."""
        layout, rewards = self._observations, batch.rewards[rows]
        if layout.plain:
            return batch.observations[rows], rewards
        each = layout.rows(layout.split(batch.observations), len(batch.slots))
        seen = [each[row] for row in rows]
        if self._turn_based:
            taken = list(map(turns.Turn._make, seen))
            seen, rewards = [t.observation for t in taken], np.array([t.rewards for t in taken])
        return np.fromiter(seen, object, len(rows)), rewards

    def render(self, **kwargs: Any) -> list[Any]:
        self._assert_is_not_closed()
        return self.server.call("call", "render", (), kwargs)

    def close(self) -> None:
        self.server.close()
        self.is_closed = True


def _rows(batch: Batch, slots: list[int]) -> list[int]:
    row_of = {slot: row for row, slot in enumerate(batch.slots.tolist())}
    return [row_of[slot] for slot in slots]
