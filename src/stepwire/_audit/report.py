"""What an audit has found, for a person and for a program."""

import textwrap
from dataclasses import asdict, dataclass
from dataclasses import field as dataclass_field
from typing import Any, Literal, NamedTuple

from stepwire._wording import printable

Recovery = Literal["quick", "whole history", "diverges", "unsupported", "unknown"]

_WIDTH, _MARGIN = 100, 10


class Place(NamedTuple):
    episode: int  # from 1
    step: int  # 0 for the reset
    seed: int | None

    def __str__(self) -> str:
        step = f"step {self.step}" if self.step else "the reset"
        seed = "no new seed" if self.seed is None else f"seed {self.seed}"
        return f"{step} of episode {self.episode} ({seed})"


@dataclass(frozen=True)
class Finding:
    """A fault makes an env unfit for the promise, and a warning does not.

    Its `kind` is "clock", "unseeded", "unrepeatable", "global generator", "set order",
    "hidden state", "saved state", "shared state", "render", "script state", "error",
    "reused array", "ignored seed", "space" or "info". An env with "saved state", such as
    NormalizeObservation's statistics, passes but is not reusable.
    """

    kind: str
    severity: Literal["fault", "warning"]
    title: str
    seen: str
    cause: str
    fix: str
    episode: int | None = None
    step: int | None = None
    field: str | None = None
    size: float | None = None  # the largest gap between two numbers there
    names: tuple[str, ...] = ()  # of the attributes or global generators behind it

    def __str__(self) -> str:
        parts = {"Seen": self.seen, "Cause": self.cause, "Fix": self.fix}
        lines = [_entry("", f"{name}: {text}") for name, text in parts.items() if text]
        return "\n".join([_entry(self.severity.upper(), f"{self.title}."), *lines])


@dataclass
class Report:
    """It is true if the env has passed, and prints as `stepwire audit` does."""

    env: str
    findings: list[Finding] = dataclass_field(default_factory=list)
    recovery: Recovery = "unknown"
    recovery_reason: str = "It was not tried."
    reusable: bool = False  # a used env was seen to give what a new one does
    episodes: int = 0
    steps: int = 0
    tried: list[str] = dataclass_field(default_factory=list)  # and made no difference
    not_tried: list[str] = dataclass_field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(each.severity != "fault" for each in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def as_dict(self) -> dict[str, Any]:
        """What `stepwire audit --json` prints."""
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        reuse = "A used env gave what a new one does, so it suits reuse_envs=True."
        if not self.reusable:
            reuse = "A used env was not seen to give what a new one does. Do not set reuse_envs."
        verdict = "It has passed. That is evidence from these episodes, and no proof."
        if not self.passed:
            verdict = "It has failed. Correct each fault, and audit it again."
        checks = [_entry("same", each) for each in self.tried]
        checks += [_entry("not tried", each) for each in self.not_tried]
        blocks = [
            f"{printable(self.env)}: {self.episodes:,} episodes, {self.steps:,} random steps",
            "\n".join(checks),
            *map(str, sorted(self.findings, key=lambda each: each.severity)),
            _entry("Recovery", f"{self.recovery.capitalize()}. {self.recovery_reason}")
            + f"\n{_entry('Reuse', reuse)}",
            verdict,
        ]
        return "\n\n".join(filter(None, blocks))

    __repr__ = __str__  # which a notebook and a failed assertion show


def _entry(label: str, text: str) -> str:
    first, *rest = printable(text, 4000, lines=True).split("\n")
    lines = [*textwrap.wrap(first, _WIDTH - _MARGIN, break_long_words=False), *rest]
    return f"{label:{_MARGIN}}" + f"\n{'':{_MARGIN}}".join(lines)
