"""A gate is a list of checks, and a check is a list of cases. The worst case decides, never an average."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from defeater.rules.bounds import Bound
from defeater.rules.verdict import Finding, Result
from defeater.study.gates import Failure

_WORST_FIRST = (Result.REFUTED, Result.NOT_MEASURED, Result.OPEN, Result.MET, Result.NOT_APPLICABLE)
_SIDES = {">=": Bound.at_least, ">": Bound.above, "<=": Bound.at_most}


def worst(results: Iterable[Result]) -> Result:
    return min(results, key=_WORST_FIRST.index, default=Result.NOT_MEASURED)


def exact(value: float) -> Bound:
    """A plain value, which has no sampling error."""
    return Bound(value, value, value)


def spread(bound: Bound) -> dict[str, float]:
    return {"mean": bound.mean, "lower": bound.lower, "upper": bound.upper}


@dataclass(frozen=True)
class Case:
    name: str
    result: Result
    bound: Bound = field(default=exact(math.nan))
    slack: float = 0.0  # orders cases of one result: the least is the nearest to failing
    failure: Failure | None = None  # where it differs from the check's


def unmeasured(name: str) -> Case:
    return Case(name, Result.NOT_MEASURED)


@dataclass(frozen=True)
class Check:
    id: str
    name: str
    failure: Failure
    needs: str
    threshold: float | None
    cases: Sequence[Case]
    note: str = ""  # replaces the description of the deciding case

    @property
    def result(self) -> Result:
        return worst(case.result for case in self.cases)

    def failures(self, result: Result) -> list[Failure]:
        return [case.failure or self.failure for case in self.cases if case.result is result]

    def waived(self) -> "Check":
        """The same check in a world that lacks what it measures. What was measured still counts."""
        cases = self.cases or [unmeasured("this world")]
        unasked = {Result.NOT_MEASURED: Result.NOT_APPLICABLE}
        return replace(self, cases=[replace(case, result=unasked.get(case.result, case.result)) for case in cases])

    def finding(self) -> Finding:
        result = self.result
        deciding = [case for case in self.cases if case.result is result]
        if result is Result.NOT_APPLICABLE:
            return Finding(self.id, self.name, result, needs=self.needs)
        if result is Result.NOT_MEASURED:
            note = self.note or f"Not measured: {', '.join(case.name for case in deciding) or self.name}."
            return Finding(self.id, self.name, result, None, self.threshold, needs=self.needs, note=note)
        case = min(deciding, key=lambda case: case.slack)
        bound, note = case.bound, self.note or self._describe(case)
        lower, upper = (bound.lower, bound.upper) if bound.lower < bound.upper else (None, None)
        value = None if math.isnan(bound.mean) else bound.mean
        return Finding(self.id, self.name, result, value, self.threshold, lower, upper, self.needs, note)

    def _describe(self, case: Case) -> str:
        among = f", the worst of {len(self.cases)}" if len(self.cases) > 1 else ""
        advice = " More independent items would settle it." if case.result is Result.OPEN else ""
        return f"{case.name[:1].upper()}{case.name[1:]}: {case.bound.mean:.3g}{among}.{advice}"

    def as_json(self) -> dict[str, Any]:
        cases = [
            {"case": c.name, "value": c.bound.mean, "lower": c.bound.lower, "upper": c.bound.upper, "result": c.result}
            for c in self.cases
        ]
        return vars(self.finding()) | {"cases": cases}


def compare(
    id: str,
    name: str,
    failure: Failure,
    side: Literal[">=", ">", "<="],
    threshold: float,
    bounds: Mapping[str, Bound | None],
    failures: Mapping[str, Failure] | None = None,
) -> Check:
    """Hold every case's bound against one threshold. None stands for a case that was not measured."""
    cases = [
        Case(
            case,
            _SIDES[side](bound, threshold),
            bound,
            threshold - bound.upper if side == "<=" else bound.lower - threshold,
            (failures or {}).get(case),
        )
        if bound
        else unmeasured(case)
        for case, bound in bounds.items()
    ]
    sampled = any(bound and bound.lower < bound.upper for bound in bounds.values())
    subject = "value" if not sampled else "upper bound" if side == "<=" else "lower bound"
    return Check(id, name, failure, f"{subject} {side} {threshold:.3g}", threshold, cases)


@dataclass(frozen=True)
class Gate:
    id: str
    checks: Sequence[Check]
    details: Mapping[str, Any] = field(default_factory=dict)  # what a report draws
    fault: str = ""  # why the harness cannot be trusted
    notes: Sequence[str] = ()

    @property
    def result(self) -> Result:
        return worst(check.result for check in self.checks)

    def failures(self, result: Result = Result.REFUTED) -> list[Failure]:
        return list(dict.fromkeys(failure for check in self.checks for failure in check.failures(result)))
