"""A space as a flat list of leaves, and a batch as one column per leaf.

Dict and Tuple are only structure. A fixed leaf (Box, Discrete, MultiDiscrete, MultiBinary) has an
array for a column. Any other leaf, such as Text or an env's own class, has a sequence of values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwire._wire.arrays import Array
from stepwire._wire.spaces import KINDS, OpaqueSpace

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class WrongShape(ValueError):
    """A value does not have its space's shape. Any other ValueError here is about its dtype."""


class Leaf:
    """One part of a space that is not a Dict or Tuple, and the checks of its values."""

    def __init__(self, space: Any, path: tuple[Any, ...], root: str) -> None:
        self.space = space
        self.path = path
        self.name = root + "".join(f"[{key!r}]" for key in path)
        self.fixed = isinstance(space, _FIXED)
        self.dtype: np.dtype[Any] = np.dtype(space.dtype if self.fixed else object)
        self.shape: tuple[int, ...] = tuple(space.shape) if self.fixed else ()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize if self.fixed else 0

    def conform(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        """`value` in a fixed leaf's dtype, cast as Gymnasium would, and never broadcast."""
        array = self.numbers(value, batch)
        if array.dtype is self.dtype or array.dtype == self.dtype:
            return array
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(cast, array):
            raise ValueError(
                f"{self.name} holds {array.dtype} values that would change in its space's "
                f"{self.dtype}; if that is meant, cast them yourself"
            )
        return cast

    def numbers(self, value: Any, batch: tuple[int, ...]) -> Array:
        """`value` as an array of the right shape, in its own dtype."""
        try:
            array: Array = np.asarray(value)
        except ValueError:
            raise WrongShape(f"{self.name} has rows of different lengths") from None
        if array.shape != batch + self.shape:
            what = f"a batch of {batch[0]} from {self.space}" if batch else self.space
            raise WrongShape(
                f"{self.name} has shape {array.shape}, but {what} needs {batch + self.shape}"
            )
        if array.dtype is not self.dtype and array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} has dtype {array.dtype}, but {self.space} needs numbers")
        return array


class Layout:
    """A space's leaves, and the way between one of its values and a list with one for each leaf."""

    def __init__(self, space: Space[Any], root: str) -> None:
        self.space = space
        self.leaves = [Leaf(part, path, root) for path, part in _walk(space, ())]
        self.bare = not isinstance(space, (spaces.Dict, spaces.Tuple))
        self.fixed = all(leaf.fixed for leaf in self.leaves)
        self.nbytes = sum(leaf.nbytes for leaf in self.leaves)
        # The one leaf, if the whole space is one array.
        self.plain = self.leaves[0] if self.bare and self.leaves[0].fixed else None

    def fits(self, other: "Layout") -> bool:
        """Whether values of both can share a batch. Their bounds may differ."""
        return self is other or _form(self) == _form(other)

    def equals(self, other: "Layout") -> bool:
        # Gymnasium's == ignores the order of keys, and an env's own class may have no == at all.
        pairs = zip(self.leaves, other.leaves, strict=False)
        return self.fits(other) and all(
            ours.space is theirs.space
            or not any("__eq__" in vars(kind) for kind in type(ours.space).__mro__[:-1])
            or isinstance(ours.space, OpaqueSpace) != isinstance(theirs.space, OpaqueSpace)
            or ours.space == theirs.space
            for ours, theirs in pairs
        )

    def split(self, value: Any) -> list[Any]:
        """The leaves of one value, or the columns of a batch."""
        if self.bare:
            return [value]
        parts = []
        for leaf in self.leaves:
            part = value
            try:
                for key in leaf.path:
                    part = part[key]
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"{leaf.name} is missing") from None
            parts.append(part)
        return parts

    def join(self, parts: Sequence[Any]) -> Any:
        """The reverse of `split`."""
        return parts[0] if self.bare else _assemble(self.space, iter(parts))

    def rows(self, columns: Sequence[Any], count: int) -> Any:
        """Each env's own value."""
        if self.bare:
            return columns[0]
        return [self.join([column[row] for column in columns]) for row in range(count)]

    def row(self, batch: Any, index: int) -> Any:
        """One env's value in a batch. A Box of shape () holds arrays, and a Discrete scalars."""
        return self.join(
            [
                column[index, ...] if isinstance(leaf.space, spaces.Box) else column[index]
                for leaf, column in zip(self.leaves, self.split(batch), strict=True)
            ]
        )

    def batch(self, values: Sequence[Any]) -> Any:
        """Several envs' values as Gymnasium batches them, each leaf in its own dtype."""
        parts = [self.split(value) for value in values]
        return self.join([[row[index] for row in parts] for index in range(len(self.leaves))])

    def check(self, value: Any, cast: bool = True) -> bool:
        """Raise ValueError unless one value has this layout, and with `cast` fits its dtypes.

        Returns whether any other value with the same types and shapes would pass too.
        """
        always = True
        for leaf, part in zip(self.leaves, self.split(value), strict=True):
            if leaf.fixed:
                array = leaf.numbers(part, ())
                if cast and array.dtype != leaf.dtype and leaf.dtype.kind != "f":
                    leaf.conform(array)
                    always = False
        return always


def _form(layout: Layout) -> list[object]:
    def kind(space: Any) -> object:
        own = space.name if isinstance(space, OpaqueSpace) else type(space).__name__
        return next((each for each in KINDS if isinstance(space, each)), own)

    return [(leaf.path, leaf.dtype, leaf.shape, kind(leaf.space)) for leaf in layout.leaves]


def _walk(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _walk(part, (*path, key))
    else:
        yield path, space


def _assemble(space: Any, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, parts) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, parts) for part in space.spaces)
    return next(parts)
