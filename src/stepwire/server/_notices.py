"""Warnings that a run gives once, however many clients and steps have cause for them."""

import logging
from collections.abc import Iterable

from stepwire._wording import printable

log = logging.getLogger("stepwire")

_MOST = 200


class Notices:
    """It owns the sentences that have been said."""

    def __init__(self) -> None:
        self._said: set[int] = set()

    def warn(self, who: str, sentences: Iterable[str]) -> None:
        """Each is a sentence without its subject, and may be a client's own text."""
        for sentence in sentences:
            if self._is_new(sentence):
                log.warning("%s %s.", who, printable(sentence, 1000))

    def warn_with_lines(self, heading: str, lines: str) -> None:
        """Only the first time that a client sends these lines."""
        if self._is_new(lines):
            log.warning("%s:\n%s", heading, printable(lines.rstrip(), 20_000, lines=True))

    def _is_new(self, text: str) -> bool:
        new = hash(text) not in self._said and len(self._said) < _MOST
        if new:
            self._said.add(hash(text))
        return new
