"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

Interval: TypeAlias = tuple[float, float]

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)


def of_a_rate(successes: int, count: int) -> Interval:
    """Wilson's, which stays honest at rates near 0 and 1."""
    middle = (successes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return middle - half if successes else 0.0, middle + half if successes < count else 1.0


def of_paired_rates(only_first: int, only_second: int, pairs: int) -> Interval:
    """Of the first rate less the second. Bonett and Price's, which adds one win to each side."""
    first, second = (only_first + 1) / (pairs + 2), (only_second + 1) / (pairs + 2)
    half = _Z * math.sqrt((first + second - (first - second) ** 2) / (pairs + 2))
    return max(-1.0, first - second - half), min(1.0, first - second + half)


def of_a_mean(values: Sequence[float]) -> Interval:
    """Student's. One value says nothing of the spread."""
    if len(values) < 2:
        return -math.inf, math.inf
    with np.errstate(invalid="ignore"):  # a return may be infinite
        mean, spread = float(np.mean(values)), float(np.std(values, ddof=1))
    half = _t_quantile(len(values) - 1) * spread / math.sqrt(len(values))
    return mean - half, mean + half


def _t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))
