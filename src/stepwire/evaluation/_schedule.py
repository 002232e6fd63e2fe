"""Which episode a free slot takes next, and what becomes of one whose client was lost."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

from stepwire._errors import ClientLost
from stepwire.evaluation._episodes import Planned

# After this many losses an episode gets a client to itself, so that it drags no other down.
_SUSPECT_AFTER = 2
_PROOF = 3  # further losses in a row at one step, after which the env counts as having crashed
_MOST_LOSSES = 20


class Schedule:
    """It owns the episodes that wait, and the steps at which each has lost its client."""

    def __init__(self, episodes: Iterable[Planned], clients: Sequence[range]) -> None:
        """`clients` has the slots of each."""
        self._waiting = [(False, each.number, each) for each in episodes]  # a heap; suspects last
        self._clients = clients
        self._losses: dict[int, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def assign(self, busy: Mapping[int, Planned]) -> dict[int, Planned]:
        """Episodes for the other slots, as far as any are waiting."""
        taken: dict[int, Planned] = {}
        for slots in self._clients if self._waiting else ():
            its_own = [busy[slot] for slot in slots if slot in busy]
            for slot in slots:
                if self._waiting and slot not in busy:
                    planned = self._waiting[0][2]
                    if its_own and any(map(self._is_suspect, (its_own[0], planned))):
                        break
                    its_own.append(heapq.heappop(self._waiting)[2])
                    taken[slot] = planned
        return taken

    def _is_suspect(self, planned: Planned) -> bool:
        return len(self._losses.get(planned.number, ())) >= _SUSPECT_AFTER

    def put_back(self, planned: Planned) -> None:
        """It is to begin again."""
        heapq.heappush(self._waiting, (self._is_suspect(planned), planned.number, planned))

    def note_loss(self, planned: Planned, step: int) -> bool:
        """Returns whether the episode itself has turned out to end its client at that step."""
        losses = self._losses.setdefault(planned.number, [])
        losses.append(step)
        if len(losses) >= _MOST_LOSSES:
            raise ClientLost(
                f"The episode with the seed {planned.seed} has lost its client {len(losses)} "
                "times, at different steps. Find out what ends the clients, such as a lack of "
                "memory, and go on from the results file."
            )
        return losses[_SUSPECT_AFTER:][-_PROOF:] == [step] * _PROOF
