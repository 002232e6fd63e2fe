"""Warnings that a run gives once, however many clients and steps have cause for them."""

import logging
from collections.abc import Iterable

from stepwire._errors import printable

log = logging.getLogger("stepwire")

_MOST = 200


class Notices:
    """It owns the sentences that have been said."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, who: str, sentences: Iterable[str]) -> None:
        """Each is a sentence without its subject, and may be a client's own text."""
        for sentence in sentences:
            if sentence[:1000] not in self._said and len(self._said) < _MOST:
                self._said.add(sentence[:1000])
                log.warning("%s %s.", who, printable(sentence, 1000))
