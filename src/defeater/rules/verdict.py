"""What every rule returns."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from defeater.record.files import plain


class Outcome(StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    INCONCLUSIVE = "INCONCLUSIVE"
    INVALID = "INVALID"
    NOT_RUN = "NOT RUN"


class Result(StrEnum):
    MET = "met"
    REFUTED = "refuted"
    OPEN = "open"
    NOT_MEASURED = "not measured"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Finding:
    """One criterion, judged."""

    id: str
    name: str
    result: Result
    value: float | None = None
    threshold: float | None = None
    lower: float | None = None  # one-sided bounds on the value, where the criterion has them
    upper: float | None = None
    needs: str = ""  # what must hold, such as "lower bound >= 1"
    note: str = ""  # what was seen, in plain words; for an open criterion, what would settle it


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str  # one or two plain sentences
    failed: list[str] = field(default_factory=list)
    criteria: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # assumptions and caveats that travel with the outcome
    details: dict[str, Any] = field(default_factory=dict)  # figures particular to a kind of study, as plain JSON

    def as_json(self) -> dict[str, Any]:
        """One flat document: the details stand beside the common fields."""
        document = asdict(self)
        return plain(document.pop("details") | document)


class Halt(Exception):
    """The study ends before any held-out item is opened."""

    def __init__(self, outcome: Outcome, reason: str, finding: Finding) -> None:
        self.verdict = Verdict(outcome, reason, [finding.id], [finding])
