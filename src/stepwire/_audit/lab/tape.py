"""The first run's episodes, in a temporary folder, for other processes to compare theirs with."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import lz4.frame

from stepwire._audit.lab.fields import shown
from stepwire._wire.messages import Fingerprint

_MOST_BYTES = 1 << 30  # of values. Past that, differences are found but not measured.


@dataclass
class Episode:
    """Its digests and places have an entry for the reset, and one for each step."""

    seed: int | None
    actions: list[bytes] = field(default_factory=list)  # pickled, since an env may change its own
    digests: list[dict[str, int]] = field(default_factory=list)
    places: list[tuple[int, int] | None] = field(default_factory=list)  # of the values
    # What a client would have sent the trainer at its reset.
    saved_state: Any = None
    logbook: bytes = b""
    fingerprint: Fingerprint | None = None


class Tape:
    """Only the audit's own processes can reach the folder."""

    def __init__(self, folder: str) -> None:
        self._folder, self._values = Path(folder), Path(folder, "values")

    def write(self, number: int, episode: Episode) -> None:
        (self._folder / str(number)).write_bytes(cloudpickle.dumps(episode))

    def read(self, number: int) -> Episode:
        episode: Episode = pickle.loads((self._folder / str(number)).read_bytes())
        return episode

    def keep(self, fields: dict[str, Any]) -> tuple[int, int] | None:
        """Returns their place, if there is room."""
        with self._values.open("ab") as file:
            if (start := file.tell()) > _MOST_BYTES:
                return None
            values = {name: shown(value) for name, value in fields.items()}
            return start, file.write(lz4.frame.compress(pickle.dumps(values)))

    def values_at(self, place: tuple[int, int]) -> dict[str, Any]:
        with self._values.open("rb") as file:
            file.seek(place[0])
            values: dict[str, Any] = pickle.loads(lz4.frame.decompress(file.read(place[1])))
        return values
