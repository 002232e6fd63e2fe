"""What the rules share: the bench, the first run, and the verdicts so far."""

from dataclasses import dataclass, field

from stepwire._check.bench import Bench
from stepwire._check.play import MODES, Play
from stepwire._check.verdicts import NotChecked, Status
from stepwire.server._batch import Batch


@dataclass
class Exam:
    bench: Bench
    most_steps: int
    native: bool = True
    features: frozenset[str] = frozenset()
    statuses: dict[str, Status] = field(default_factory=dict)
    first: Play | None = None  # the first run, if it was sound
    first_step: Batch | None = None
    steps: int = 0  # of the first run

    def passed(self, rule: str) -> bool:
        return self.statuses.get(rule) == "passed"

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if mode in self.features]

    def reference(self) -> Play:
        if self.first is None:
            raise NotChecked("plain steps must work first")
        return self.first

    def play(self, *wanted: str, mode: str | None = None) -> Play:
        """A new run from the first one's seeds."""
        usual = self.reference().mode
        return Play(self.bench.session(*wanted), mode or usual).begin()

    def run(self, play: Play, steps: int | None = None) -> Play:
        """As many steps as the first run had, or `steps`."""
        for _ in range(steps or self.steps):
            if play.go_on(self.passed("reset_mask")) is None:
                break
        return play

    def compare(self, play: Play, how: str) -> str:
        """Returns a note for the verdict if the runs cannot be compared."""
        if not self.passed("seeding"):
            return "in form only: without seeding, runs cannot be compared"
        play.compare(self.reference(), how)
        return ""
