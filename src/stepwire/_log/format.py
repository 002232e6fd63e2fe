"""The episode log's columns."""

from typing import NamedTuple

COLUMNS = ("step", "slot", "episode", "return", "length")
HEADER = ",".join(COLUMNS)


class LoggedEpisode(NamedTuple):
    step: int
    slot: int
    episode: int
    reward: float
    length: int


class Unreadable(Exception):
    """The cause, without the file's name."""
