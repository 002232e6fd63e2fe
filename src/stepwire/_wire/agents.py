"""The agents of an env that has several, each of which takes a slot."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from gymnasium import spaces

from stepwire._errors import ProtocolError
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.arrays import decode
from stepwire._wire.layout import Layout
from stepwire._wire.spaces import OpaqueSpace
from stepwire._wording import printable

ALIVE = "alive"  # the key in a slot's info that says whether its row comes from the env
ORDER = "order"  # the key in `others` for what does not have its agents in the order of the slots
# The slots of agents whose spaces differ have no space in common, so they hold plain values.
_ANY_AGENT = OpaqueSpace("Agents")


class _Declared(msgspec.Struct, omit_defaults=True):
    """`agents` in a `join`."""

    ids: list[Any]
    spaces: list[tuple[msgspec.Raw, msgspec.Raw]] | None = None  # only if they differ


_DECLARED = msgspec.msgpack.Decoder(_Declared)


class Spaces(NamedTuple):
    observations: Layout
    actions: Layout

    def equals(self, other: "Spaces") -> bool:
        return self.observations.equals(other.observations) and self.actions.equals(other.actions)


class Agents:
    """An env's possible agents in the order of their slots, and each one's spaces."""

    def __init__(self, ids: Sequence[Any], each: Sequence[Spaces]) -> None:
        self.ids, self.spaces = list(ids), list(each)
        self.alike = all(map(each[0].equals, set(each) - {each[0]}))
        any_agent = Spaces(Layout(_ANY_AGENT, "observation"), Layout(_ANY_AGENT, "action"))
        self.of_a_slot = each[0] if self.alike else any_agent

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        return printable(", ".join(map(str, self.ids)), 200)

    def equals(self, other: "Agents") -> bool:
        pairs = set(zip(self.spaces, other.spaces, strict=False))  # most agents share theirs
        return self.ids == other.ids and all(ours.equals(theirs) for ours, theirs in pairs)

    def declare(self, codec: values.Codec) -> msgspec.Raw:
        def describe(layout: Layout) -> msgspec.Raw:
            return msgspec.Raw(m.to_msgpack(codec.describe_space(layout.space, values.ANY_DEPTH)))

        own = None if self.alike else [(describe(one), describe(two)) for one, two in self.spaces]
        try:
            ids = codec.pack_each(self.ids)
        except values.CannotTravel as error:
            raise values.CannotTravel(
                f"{error}. Make its possible_agents text, numbers or tuples of those"
            ) from None
        return msgspec.Raw(m.to_msgpack(_Declared(ids, own)))

    @staticmethod
    def descriptions(data: msgspec.Raw) -> list[tuple[bytes, str]]:
        """What `read` would ask to have built."""
        return [
            (bytes(description), root)
            for pair in decode(_DECLARED, data).spaces or ()
            for description, root in zip(pair, ("observation", "action"), strict=True)
        ]

    @classmethod
    def read(
        cls,
        data: msgspec.Raw,
        size: int,
        of_a_slot: Spaces,
        codec: values.Codec,
        build: Callable[[bytes, str], Layout],
    ) -> "Agents":
        """Those of a client with `size` slots. `build` makes a space from its description."""
        declared = decode(_DECLARED, data)
        count = len(declared.ids)
        if not count or size % count:
            raise ProtocolError(f"its {size} slots are not whole envs of {count} `agents`")
        ids = codec.unpack_each(declared.ids)
        try:
            distinct = len(set(ids)) == count
        except TypeError:
            distinct = False
        if not distinct:
            raise ProtocolError("its agents' `ids` must be distinct, and fit to be keys")
        if declared.spaces is None:
            return cls(ids, [of_a_slot] * count)
        if len(declared.spaces) != count:
            raise ProtocolError(f"it must give the `spaces` of all {count} agents")
        each = [
            Spaces(build(bytes(observations), "observation"), build(bytes(actions), "action"))
            for observations, actions in declared.spaces
        ]
        agents = cls(ids, each)
        if not agents.of_a_slot.equals(of_a_slot):
            raise ProtocolError("where agents' spaces differ, a slot's are the opaque `Agents`")
        return agents


def blank(layout: Layout) -> Any:
    """What the slot of an agent that is absent shows: zeros, or else something empty."""
    return layout.join([_blank(leaf.space, leaf.fixed) for leaf in layout.leaves])


def _blank(space: Any, fixed: bool) -> Any:
    if fixed:
        zeros = np.zeros(space.shape, space.dtype)
        return zeros[()] if isinstance(space, spaces.Discrete) else zeros
    return "" if isinstance(space, spaces.Text) else None
