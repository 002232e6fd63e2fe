"""The figures that `BridgeServer.status` and `stepwire status` show.

A client's `host` is the name that it has given, or else the address that it has connected from.
`env_ms` is by the client's own clock. `link_ms` is the rest of the round trip: the network, the
client's wait for a core, and any delay before the trainer reads the reply.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from stepwire._links.address import Address
from stepwire.server._seat_connection import SeatConnection
from stepwire.server._state import Core, Seat
from stepwire.server._stepping.episodes import Episodes

_WINDOW = 5.0

_Totals = tuple[int, float, float]


class StatusTracker:
    """It owns the earlier totals from which rates are means over the last one to two windows."""

    def __init__(self, core: Core, episodes: Episodes) -> None:
        self._core, self._episodes = core, episodes
        self._marks: deque[tuple[float, int, dict[SeatConnection, _Totals]]] = deque(maxlen=2)
        self._marks.append((time.monotonic(), 0, {}))

    def check_timers(self, connections: Mapping[Seat, SeatConnection], now: float) -> None:
        if not self._core.started:
            self._marks[0] = now, 0, {}
        elif now > self._marks[-1][0] + _WINDOW:
            totals = {connection: _totals(connection) for connection in connections.values()}
            self._marks.append((now, self._episodes.mean_step, totals))

    def figures(
        self, connections: Mapping[Seat, SeatConnection], addresses: Sequence[Address]
    ) -> dict[str, Any]:
        now, core, episodes = time.monotonic(), self._core, self._episodes
        since, step, totals = self._marks[0]
        in_order = [connections[seat] for seat in core.seats]
        return {
            "addresses": [str(address) for address in addresses],
            "num_envs": core.num_envs,
            "filled": core.filled,
            "step": episodes.mean_step,
            "steps_per_second": (episodes.mean_step - step) / max(now - since, 1e-9),
            "episodes": episodes.finished,
            "recent_returns": [_finite(value) for value in episodes.recent],
            "clients": [_client(each, totals.get(each), now) for each in in_order],
        }


def _client(connection: SeatConnection, before: _Totals | None, now: float) -> dict[str, Any]:
    seat, totals = connection.seat, _totals(connection)
    if before and before[0] < totals[0]:  # else it has been idle, so take its whole life
        totals = totals[0] - before[0], totals[1] - before[1], totals[2] - before[2]
    answers, in_envs, in_all = totals
    in_envs = min(max(0.0, in_envs), in_all)  # the client's own word, which may be NaN
    return {
        "name": seat.client.name,
        "host": seat.client.host or None,
        "pid": (seat.client.join.pid or None) if seat.client.join else None,
        "features": sorted(map(str, seat.client.features)),
        "dialect": connection.dialect.name,
        "link": connection.scheme,
        "first_slot": seat.start,
        "num_envs": seat.size,
        "state": seat.presence.name.lower(),
        "reconnects": connection.reconnects,
        "restarts": seat.restarts,
        # A client that reports no time of its own has it all counted as link time.
        "env_ms": 1e3 * in_envs / answers if in_envs else None,
        "link_ms": 1e3 * (in_all - in_envs) / answers if answers else None,
        "awaited_seconds": now - connection.asked_at if seat.request else 0.0,
        "sent_as_values": connection.dialect.sent_as_values,
    }


def _totals(connection: SeatConnection) -> _Totals:
    return connection.answers, connection.env_seconds, connection.total_seconds


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
