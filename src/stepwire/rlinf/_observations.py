"""The clients' observations as the dict of tensors that RLinf's policies read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from stepwire._errors import BridgeError
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout, Leaf
from stepwire._wording import printable

# RLinf's name for each part of an observation, and the config key that says where it comes from.
PARTS = {
    "states": "state_keys",
    "main_images": "image_key",
    "wrist_images": "wrist_image_key",
    "extra_view_images": "extra_view_image_keys",
    "task_descriptions": "text_key",
}
_IMAGES = ("main_images", "wrist_images", "extra_view_images")
_ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)


class Observations:
    """It owns the choice of which parts of the clients' space make each of RLinf's keys."""

    def __init__(
        self, space: Space[Any], keys: Mapping[str, Sequence[str]], task: str, obs_dim: int | None
    ) -> None:
        """`keys` holds the names under each config key that is set; `task` is the default text."""
        self._layout = Layout(space, "observation")
        self._task = task
        leaves = self._layout.leaves
        self._parts = {
            part: [leaf for name in keys[key] for leaf in self._find(part, name)]
            for part, key in PARTS.items()
            if key in keys
        }
        taken = {leaf for chosen in self._parts.values() for leaf in chosen}
        for part in PARTS.keys() - self._parts.keys():
            free = [leaf for leaf in leaves if leaf not in taken]
            self._parts[part] = self._default(part, free)
        self._check(obs_dim)

    def convert(self, batch: Any, finals: Mapping[int, Any] | None = None) -> dict[str, Any]:
        """One batch, with each slot in `finals` replaced by that observation."""
        columns = dict(zip(self._layout.leaves, self._layout.split(batch), strict=True))
        if finals:
            columns = {
                leaf: column.copy() if leaf.fixed else list(column)
                for leaf, column in columns.items()
            }
            for slot, observation in finals.items():
                for column, value in zip(
                    columns.values(), self._layout.split(observation), strict=True
                ):
                    column[slot] = value

        result: dict[str, Any] = {}
        for part in PARTS:
            leaves = self._parts[part]
            if part == "task_descriptions":
                size = len(next(iter(columns.values())))
                texts = columns[leaves[0]] if leaves else [""] * size
                result[part] = [text or self._task for text in texts]
            elif leaves and part == "states":
                flat = [_flatten(leaf, columns[leaf]) for leaf in leaves]
                result[part] = torch.from_numpy(np.concatenate(flat, axis=1, dtype=np.float32))
            elif leaves:
                views = [columns[leaf] for leaf in leaves]
                images = np.stack(views, axis=1) if self._stacked(part) else views[0]
                result[part] = torch.from_numpy(images)
        return result

    def restore(self, handed: Mapping[str, Any], sent: Any, rows: int | slice) -> Any:
        """What was `sent` for `rows`, with its states and images read back from `handed`."""
        values = dict(zip(self._layout.leaves, self._layout.split(sent), strict=True))
        start = 0
        for leaf in self._parts["states"]:
            stop = start + spaces.flatdim(leaf.space)
            if not isinstance(leaf.space, _ONE_HOT):
                states = handed["states"].numpy()[rows, start:stop]
                values[leaf] = unround(states, np.asarray(values[leaf], leaf.dtype))
            start = stop
        for part in _IMAGES:
            for view, leaf in enumerate(self._parts[part]):
                images = handed[part].numpy()
                values[leaf] = images[rows, view] if self._stacked(part) else images[rows]
        return self._layout.join(list(values.values()))

    def _stacked(self, part: str) -> bool:
        """RLinf wants an axis of views on extra images always, on wrist images if several."""
        leaves = self._parts[part]
        return len(leaves) > 1 or (part == "extra_view_images" and len(leaves[0].shape) <= 3)

    def _find(self, part: str, name: str) -> list[Leaf]:
        """The leaves at or under a dotted path, else the one leaf whose path ends that way."""
        leaves = self._layout.leaves
        found = [leaf for leaf in leaves if f"{_name(leaf)}.".startswith(f"{name}.")]
        if not found:
            found = [leaf for leaf in leaves if _name(leaf).endswith(f".{name}")]
            if len(found) != 1:
                count = "more than once" if found else "nowhere"
                raise self._refusal(f"{PARTS[part]} names {name!r}, which the clients send {count}")
        for leaf in found:
            if not _can_be(part, leaf):
                raise self._refusal(
                    f"{PARTS[part]} names {name!r}, which cannot be RLinf's {part}. States are "
                    "numbers, images are [height, width] or [height, width, channels], and a task "
                    "is Text"
                )
        return found

    def _default(self, part: str, free: list[Leaf]) -> list[Leaf]:
        """What has RLinf's own name; else every state, the only image, the only text."""
        named = [leaf for leaf in free if leaf.path[:1] == (part,) and _suits(part, leaf)]
        free = [leaf for leaf in free if not leaf.path or leaf.path[0] not in PARTS]
        if named or part in ("wrist_images", "extra_view_images"):
            return named
        if part == "states":
            return [leaf for leaf in free if leaf.fixed and not _suits("main_images", leaf)]
        fitting = [leaf for leaf in free if _suits(part, leaf)]
        if len(fitting) > 1:
            raise self._refusal(f"{PARTS[part]} must say which is RLinf's {part} ([] for none)")
        return fitting

    def _check(self, obs_dim: int | None) -> None:
        for part, leaves in self._parts.items():
            if len(leaves) > 1 and part in ("main_images", "task_descriptions"):
                raise self._refusal(f"{PARTS[part]} must name one value, not {len(leaves)}")
            shapes = {leaf.shape for leaf in leaves} if part in _IMAGES else set()
            if len(shapes) > 1 or (len(leaves) > 1 and any(len(shape) > 3 for shape in shapes)):
                raise self._refusal(f"{PARTS[part]} must name single images of one shape")
        if not self._parts["states"] and not self._parts["main_images"]:
            raise self._refusal("state_keys and image_key leave the policy nothing to see")
        size = sum(spaces.flatdim(leaf.space) for leaf in self._parts["states"])
        if obs_dim not in (None, size):
            raise self._refusal(f"The model's obs_dim is {obs_dim}, but state_keys gives {size}")

    def _refusal(self, problem: str) -> BridgeError:
        sent = ", ".join(
            f"{_name(leaf)!r} " + (f"{leaf.dtype} {leaf.shape}" if leaf.fixed else "text or other")
            for leaf in self._layout.leaves
        )
        return BridgeError(f"{problem}. The clients send: {printable(sent, 2000)}.")


def unround(handed: Array, sent: Array) -> Array:
    """`sent` where float32 `handed` is its rounding, and elsewhere what `handed` holds."""
    handed = handed.reshape(sent.shape)
    with np.errstate(all="ignore"):
        same = handed.view(np.uint32) == sent.astype(np.float32).view(np.uint32)
        return np.where(same, sent, handed.astype(sent.dtype))


def _name(leaf: Leaf) -> str:
    # "obs" is what a PlugRL client calls a whole observation, so one config serves both dialects.
    return ".".join(map(str, leaf.path)) or "obs"


def _can_be(part: str, leaf: Leaf) -> bool:
    """Whether a leaf that the config names can be this part. It may be an unusual image."""
    if part in _IMAGES:
        return leaf.fixed and 2 <= len(leaf.shape) <= (3 if part == "main_images" else 4)
    return _suits(part, leaf)


def _suits(part: str, leaf: Leaf) -> bool:
    """Whether a leaf is plainly of this part's kind, so that no key has to name it."""
    if part == "states":
        return leaf.fixed
    if part == "task_descriptions":
        return isinstance(leaf.space, spaces.Text)
    return leaf.dtype == np.uint8 and len(leaf.shape) > 2 and _can_be(part, leaf)


def _flatten(leaf: Leaf, column: Any) -> Any:
    if isinstance(leaf.space, _ONE_HOT):
        return np.array([spaces.flatten(leaf.space, value) for value in column])
    return column.reshape(len(column), -1)
