"""What shows in one run alone: observations outside their space, and arrays that are reused."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwire._audit.lab.drivers import BatchDriver, Driver
from stepwire._audit.lab.fields import infos_of, observations_of, shown
from stepwire._audit.report import Finding, Place

_HELD_FOR = 4  # steps, since an env may take turns between several arrays


class Habits:
    """It owns the arrays of the last few steps, with copies, and the first finding of each kind."""

    def __init__(self, driver: Driver, attributes: Callable[[], dict[str, Any]]) -> None:
        self._driver, self._attributes = driver, attributes
        self._held: deque[list[tuple[str, Any, bytes]]] = deque(maxlen=_HELD_FOR)
        self._was_final = False
        self.findings: dict[str, Finding] = {}

    def look(self, place: Place) -> None:
        """After each reset and step."""
        self._check_held(place)
        driver, parts = self._driver, list(observations_of(self._driver))
        for name, leaf, part in parts:
            self._check_space(place, name, leaf, part)
        given = [*((name, part) for name, _, part in parts), *infos_of(driver)]
        self._held.append([(n, v, v.tobytes()) for n, v in given if isinstance(v, np.ndarray)])
        self._was_final = driver.is_over and not isinstance(driver, BatchDriver)

    def _check_held(self, place: Place) -> None:
        for held in self._held:
            for name, array, data in held:
                is_final = (
                    self._was_final and held is self._held[-1] and not name.startswith("info")
                )
                kind = "final" if is_final else "reuse"
                if kind not in self.findings and array.tobytes() != data:
                    self.findings[kind] = self._reuse(place, name, array, is_final)

    def _reuse(self, place: Place, name: str, array: Any, is_final: bool) -> Finding:
        holders = tuple(
            label
            for label, value in self._attributes().items()
            if isinstance(value, np.ndarray) and np.may_share_memory(value, array)
        )
        harm = "A trainer that keeps it in-process would see it change. The bridge copies it."
        if is_final:
            harm = (
                "That was an episode's last observation. SB3's own vector envs would give the "
                "next episode's first in its place, and the bridge gives the true one."
            )
        return Finding(
            "reused array",
            "fault" if is_final else "warning",
            "The env writes over an array that it has returned",
            f"At {place}, it changed the {name} that it had returned earlier. {harm}",
            f"It is the array {holders[0]}." if holders else "",
            "Return a new array each time, as in `return self.state.copy()`.",
            *place[:2],
            field=name,
            names=holders,
        )

    def _check_space(self, place: Place, name: str, leaf: Any, part: Any) -> None:
        value = leaf.conform(part) if leaf.fixed else part
        space, troubles = leaf.space, {}
        if "outside" not in self.findings and not _contains(space, value):
            troubles["outside"] = _outside(space, value)
        if isinstance(space, spaces.Box) and not np.can_cast(np.asarray(part).dtype, leaf.dtype):
            own = np.asarray(part).dtype
            troubles["dtype"] = f"is {own}, and a trainer gets it as its space's {leaf.dtype}", None
        for kind in troubles.keys() - self.findings.keys():
            words, size = troubles[kind]
            self.findings[kind] = Finding(
                "space",
                "warning",
                "An observation is outside its space",
                f"At {place}, the {name} {words}.",
                "",
                "Correct observation_space, or clip or cast the observation to fit it.",
                *place[:2],
                field=name,
                size=size,
            )


def _contains(space: Any, value: Any) -> bool:
    try:
        return bool(space.contains(value))
    except NotImplementedError:  # an env's own class of space need not say
        return True


def _outside(space: Any, value: Any) -> tuple[str, float | None]:
    """Words for it, and how far outside it is."""
    if not isinstance(space, spaces.Box):
        return f"is {shown(value)}, which {space} does not contain", None
    with np.errstate(all="ignore"):
        number = value.astype(np.float64)
        gaps = np.fmax(space.low - number, number - space.high)
    at = np.unravel_index(
        np.where(np.isnan(number), np.inf, np.nan_to_num(gaps)).argmax(), gaps.shape
    )
    where = f" at {list(map(int, at))}" if value.size > 1 else ""
    words = f"is {value[at]!s}{where}, outside {space.low[at]!s} to {space.high[at]!s}"
    return words, float(gaps[at]) if np.isfinite(gaps[at]) else None
