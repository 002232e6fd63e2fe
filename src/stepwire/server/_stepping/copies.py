"""Refuses batched simulators that would repeat each other's episodes."""

from collections.abc import Sequence
from typing import Any

from stepwire._errors import Unsupported
from stepwire.server._state import Seat


def check_no_copies(seats: Sequence[Seat], seeds: Sequence[Any] | None) -> None:
    """Slots to which the trainer gives one seed are meant to be alike."""
    firsts: dict[int, tuple[int, Seat]] = {}
    for seat in seats:
        for slot, fixed in zip(seat.slots, seat.client.fixed_seeds, strict=False):
            first, its_seat = firsts.setdefault(fixed, (slot, seat))
            meant = seeds and seeds[slot] is not None and seeds[slot] == seeds[first]
            if its_seat is not seat and not meant:
                raise Unsupported(
                    f"Slots {first} and {slot} would repeat each other's episodes: clients "
                    f"{its_seat} and {seat} seeded their simulators alike when they made them, and "
                    "reset(seed=...) does not undo that. Give each its own seed in the factory, "
                    "such as seed = int(os.environ['STEPWIRE_SLOT']). Pass it to "
                    "envpool.make_gymnasium(..., seed=seed), or for ManiSkill to torch.manual_seed."
                )
