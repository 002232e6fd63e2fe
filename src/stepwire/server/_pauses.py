"""The time that counts towards deadlines, which leaves out that at a debugger's prompt."""

from time import monotonic


class Pauses:
    """It owns the spans of time during which a client stood at a prompt."""

    def __init__(self) -> None:
        self.paused = False
        self._spans: list[tuple[float, float]] = []
        self._noted_at = monotonic()

    def note(self, paused: bool) -> None:
        """A pause lasts from the last note before it until the first one after it."""
        now = monotonic()
        if self.paused:
            self._spans[-1] = self._spans[-1][0], now
        elif paused:
            self._spans.append((self._noted_at, now))
        self.paused, self._noted_at = paused, now

    def elapsed(self, since: float, now: float) -> float:
        """The seconds that count, between those two moments."""
        seconds = now - since
        for start, end in reversed(self._spans):
            if end <= since:
                break
            seconds -= end - max(start, since)
        return seconds

    def have_passed(self, seconds: float, since: float, now: float) -> bool:
        return not self.paused and self.elapsed(since, now) > seconds
