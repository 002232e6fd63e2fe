"""What the rules share: the harness, the first run, and the verdicts so far."""

from dataclasses import dataclass, field

from stepwire._check.harness import Harness
from stepwire._check.rollout import Rollout
from stepwire._check.verdicts import NotChecked, Status
from stepwire._wire.features import MODES, Feature
from stepwire.server._batch import Batch


@dataclass
class CheckContext:
    """It owns the verdicts so far, and the first run, with which later ones are compared."""

    harness: Harness
    most_steps: int
    native: bool = True
    features: frozenset[str] = frozenset()
    statuses: dict[str, Status] = field(default_factory=dict)
    first: Rollout | None = None  # the first run, if it was sound
    first_step: Batch | None = None
    steps: int = 0  # of the first run

    def passed(self, rule: str) -> bool:
        return self.statuses.get(rule) == "passed"

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if mode in self.features]

    def reference(self) -> Rollout:
        if self.first is None:
            raise NotChecked("plain steps must work first")
        return self.first

    def rollout(self, *wanted: str, mode: str | None = None) -> Rollout:
        """A new run from the first one's seeds."""
        usual = self.reference().mode
        wanted += (Feature.COLUMNS,) * self.passed(Feature.COLUMNS)
        return Rollout(self.harness.session(*wanted), mode or usual).begin()

    def run(self, rollout: Rollout, steps: int | None = None) -> Rollout:
        """As many steps as the first run had, or `steps`."""
        for _ in range(steps or self.steps):
            if rollout.go_on(self.passed("reset_mask")) is None:
                break
        return rollout

    def compare(self, rollout: Rollout, how: str) -> str:
        """Returns a note for the verdict if the runs cannot be compared."""
        if not self.passed("seeding"):
            return "in form only: without seeding, runs cannot be compared"
        rollout.compare(self.reference(), how)
        return ""
