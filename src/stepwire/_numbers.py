"""The check of an argument or option that must be a number."""

import math
from numbers import Integral, Real
from typing import Any


def check_number(
    name: str,
    value: Any,
    least: float,
    most: float = math.inf,
    *,
    whole: bool = False,
    optional: bool = False,
) -> None:
    if value is None and optional:
        return
    number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not number or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}")
