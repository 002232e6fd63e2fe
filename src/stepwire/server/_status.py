"""The figures that `BridgeServer.status` and `stepwire status` show."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from stepwire._links.address import Address
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._stepping.episodes import Episodes

_WINDOW = 5.0

_Totals = tuple[int, float, float]


class StatusTracker:
    """Rates and times are means over the last one to two windows."""

    def __init__(self, episodes: Episodes) -> None:
        self.restarts: Counter[int] = Counter()  # by first slot
        self._episodes = episodes
        self._marks: deque[tuple[float, int, dict[ClientInfo, _Totals]]] = deque(maxlen=2)
        self._marks.append((time.monotonic(), 0, {}))

    def check_timers(self, clients: Clients, now: float) -> None:
        if not clients.core.started:
            self._marks[0] = now, 0, {}
        elif now > self._marks[-1][0] + _WINDOW:
            totals = {client: _totals(client) for client in clients.seated}
            self._marks.append((now, self._episodes.step, totals))

    def figures(self, clients: Clients, addresses: Sequence[Address]) -> dict[str, Any]:
        now, episodes = time.monotonic(), self._episodes
        since, step, totals = self._marks[0]
        return {
            "addresses": [str(address) for address in addresses],
            "num_envs": clients.core.num_envs,
            "filled": clients.core.filled,
            "step": episodes.step,
            "steps_per_second": (episodes.step - step) / max(now - since, 1e-9),
            "episodes": episodes.finished,
            "recent_returns": [_finite(value) for value in episodes.recent],
            "clients": [self._client(each, totals.get(each), now) for each in clients.seated],
        }

    def _client(self, client: ClientInfo, before: _Totals | None, now: float) -> dict[str, Any]:
        seat, totals = client.seat, _totals(client)
        if before and before[0] < totals[0]:  # else it has been idle, so take its whole life
            totals = totals[0] - before[0], totals[1] - before[1], totals[2] - before[2]
        answers, in_envs, in_all = totals
        in_envs = min(max(0.0, in_envs), in_all)  # the client's own word, which may be NaN
        return {
            "name": client.name,
            "dialect": client.dialect.name,
            "link": client.scheme,
            "first_slot": seat.start,
            "num_envs": seat.size,
            "state": seat.presence,
            "reconnects": client.reconnects,
            "restarts": self.restarts[seat.start],
            # A client that reports no time of its own has it all counted as link time.
            "env_ms": 1e3 * in_envs / answers if in_envs else None,
            "link_ms": 1e3 * (in_all - in_envs) / answers if answers else None,
            "awaited_seconds": now - client.asked_at if seat.phase == "asked" else 0.0,
        }


def _totals(client: ClientInfo) -> _Totals:
    return client.answers, client.env_seconds, client.total_seconds


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
