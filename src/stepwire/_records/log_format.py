"""The episode log's columns, and how the writer spells a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMNS = ("step", "slot", "episode", "return", "length")
HEADER = ",".join(COLUMNS)
ROW = "%d,%d,%d,%.6f,%d\n"

Table = NDArray[np.float64]  # a row for each episode, with the log's columns


class LoggedEpisode(NamedTuple):
    step: int
    slot: int
    episode: int
    reward: float
    length: int


class Unreadable(Exception):
    """The cause, without the file's name."""


def parse_rows(text: str) -> Table:
    """Of rows as the writer spells them."""
    if not text.strip():
        return np.empty((0, len(COLUMNS)))
    # Whole numbers are much quicker to parse as such.
    rows = np.loadtxt(text.splitlines(), "i8,i8,i8,f8,i8", comments=None, delimiter=",", ndmin=1)
    return np.column_stack([rows[name] for name in rows.dtype.names or ()])
