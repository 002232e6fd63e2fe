"""The named values of one reset or step, and the words for how two of them differ."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stepwire._audit.lab.drivers import Driver
from stepwire._wire.digests import digest
from stepwire._wire.layout import Layout
from stepwire._wire.spaces import OpaqueSpace

INFO = "info"
_ANYTHING = Layout(OpaqueSpace("Anything"), "")
_SECONDS = "info['episode']['t']"  # of Monitor and RecordEpisodeStatistics
_DEEPEST = 4  # levels of an info that are told apart


def observations_of(driver: Driver) -> Iterator[tuple[str, Any, Any]]:
    """The name, the leaf and the env's own object, for each part of the latest observations."""
    for place, (role, row) in enumerate(zip(driver.roles, driver.rows, strict=True)):
        if driver.is_present(place):
            layout = role.observations
            for leaf, part in zip(layout.leaves, layout.split(row.observation), strict=True):
                yield leaf.name + role.suffix, leaf, part


def infos_of(driver: Driver) -> Iterator[tuple[str, Any]]:
    for role, row in zip(driver.roles, driver.rows, strict=True):
        for name, value in _flat(INFO, row.info or {}, _DEEPEST):
            if not name.endswith(_SECONDS.removeprefix(INFO)):
                yield name + role.suffix, value


def _flat(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if not depth or not isinstance(value, Mapping):
        yield name, value
        return
    for key, each in value.items():
        yield from _flat(f"{name}[{key!r}]", each, depth - 1)


def fields_of(driver: Driver) -> dict[str, Any]:
    """As a trainer would get them. It raises ValueError for an observation that cannot be sent."""
    fields = {
        name: leaf.conform(part) if leaf.fixed else part
        for name, leaf, part in observations_of(driver)
    }
    for role, row in zip(driver.roles, driver.rows, strict=True):
        fields["reward" + role.suffix] = np.array(row.reward, np.float64)
        fields["terminated" + role.suffix] = np.array(row.terminated, bool)
        fields["truncated" + role.suffix] = np.array(row.truncated, bool)
    return fields | dict(infos_of(driver))


def digests_of(fields: dict[str, Any]) -> dict[str, int]:
    digests = {}
    for name, value in fields.items():
        # An info may hold anything at all, and what cannot be sent is left out of it.
        with contextlib.suppress(*([Exception] if name.startswith(INFO) else [])):
            digests[name] = digest(_ANYTHING, value)
    return digests


def differing_field(ours: dict[str, int], theirs: dict[str, int], of_info: bool) -> str:
    """The first one, either of the infos or of the rest. It is "" if there is none."""
    names = (name for name in ours | theirs if name.startswith(INFO) == of_info)
    return next((name for name in names if ours.get(name) != theirs.get(name)), "")


def shown(value: Any) -> Any:
    """Numbers as an array, and anything else as text."""
    if isinstance(value, (np.ndarray, np.generic, bool, int, float)):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    text = reprlib.Repr()
    text.maxstring = text.maxother = 120
    return text.repr(value)


def contrast(found: Any, expected: Any) -> tuple[str, float | None]:
    """Words for two `shown` values, and the largest gap between them. None is a missing value."""
    if found is None or expected is None:
        return ("is missing" if found is None else "is there, and was not"), None
    are_arrays = isinstance(found, np.ndarray) and isinstance(expected, np.ndarray)
    if not are_arrays:
        return ("differs" if str(found) == str(expected) else f"is {found}, not {expected}"), None
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}", None
    unequal = (found != expected) & ((found == found) | (expected == expected))
    if not unequal.any():
        return "has equal numbers with other bits, such as 0.0 and -0.0", 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(found.astype(np.float64) - expected.astype(np.float64))
    at = np.unravel_index(
        np.where(unequal, np.nan_to_num(gaps, nan=np.inf), -1).argmax(), gaps.shape
    )
    words = f"is {found[at]!s}, not {expected[at]!s}"
    if found.size > 1:
        words = f"differs in {unequal.sum()} of {found.size} numbers: {list(map(int, at))} {words}"
    if found.dtype == bool or not np.isfinite(gaps[at]):
        return words, None
    return f"{words} (off by {gaps[at]:.3g})", float(gaps[at])
