"""How a run's slots are divided among hosts, and on each host among clients."""

import heapq
from collections.abc import Sequence

from stepwire._launcher import LaunchSpec, Share, evenly
from stepwire._wire.hosts import MAX_CLIENTS, Offer


def divide(
    plan: LaunchSpec, clients: int | None, offers: Sequence[Offer]
) -> list[tuple[Share, int]] | None:
    """Each client's share and the index of its host's offer, or None if they lack the room."""
    if clients:
        shares = plan.shares(clients)
        homes = _deal([share.num_envs for share in shares], [offer.room for offer in offers])
        return None if homes is None else list(zip(shares, homes, strict=True))
    # A warm client's env may have several agents or be a batch, and then cannot be cut.
    warm_size, unit = max((offer.warm_size for offer in offers), default=0), plan.slots_per_env
    is_batch = warm_size > unit and not plan.num_envs % warm_size and not warm_size % unit
    unit = warm_size if is_batch else unit
    dealt = _deal([1] * (plan.num_envs // unit), [offer.room // unit for offer in offers])
    if dealt is None:
        return None
    sizes, homes = [], []
    for home, offer in enumerate(offers):
        count = dealt.count(home)
        alone = count if is_batch else min(count, offer.warm * (offer.warm_size == unit))
        rest = count - alone
        sharing = min(rest, max(1, offer.free_cores - alone), MAX_CLIENTS)
        own = [1] * alone + (evenly(rest, sharing) if rest else [])
        sizes += [size * unit for size in own]
        homes += [home] * len(own)
    return list(zip(plan.shares_of(sizes), homes, strict=True))


def _deal(sizes: list[int], rooms: list[int]) -> list[int] | None:
    """For each size, the index of a room. Each goes where it leaves the smallest part taken."""
    left, homes = list(rooms), [0] * len(sizes)
    for size in sorted(set(sizes), reverse=True):

        def entry(home: int, size: int = size) -> tuple[float, int]:
            return (rooms[home] - left[home] + size / 2) / rooms[home], home

        fitting = sorted(entry(home) for home in range(len(rooms)) if left[home] >= size)
        for index in (index for index, each in enumerate(sizes) if each == size):
            if not fitting:
                return None
            homes[index] = home = heapq.heappop(fitting)[1]
            left[home] -= size
            if left[home] >= size:
                heapq.heappush(fitting, entry(home))
    return homes
