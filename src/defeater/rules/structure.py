"""The structure test: do profiles go together in ways that independent task variables do not explain?

Two profiles can also go together because both follow something that nobody declared, and no reading of unedited
activations can tell that from a link. So a relation must also hold when the first profile is switched by hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from defeater.rules.bounds import MIN_UNITS, Bound, mean_bound
from defeater.rules.gates import wording
from defeater.rules.gates.checks import Check, compare, exact, spread, worst
from defeater.rules.gates.evidence import Groups
from defeater.rules.gates.statistics import Sample, bounded, count_units
from defeater.rules.gates.trial import non_finite
from defeater.rules.verdict import Outcome, Result, Verdict
from defeater.study.gates import Thresholds

IDENTITY: dict[str, Any] = {"rule": "structure", "rule_version": 1}
_LEAST_GAIN = 0.01  # the share of the independent account's squared error that a relation must remove


@dataclass(frozen=True)
class Observed:
    """Unedited items of one split."""

    first: np.ndarray  # [item] bool: the state of the profile that the relation starts from
    second: np.ndarray  # [item] bool
    cells: Sequence[str]  # by item: its combination of task labels
    nuisances: np.ndarray  # [item, nuisance]; for a transition, the second profile's previous state is one


@dataclass(frozen=True)
class Relation:
    name: str
    sign: Literal[1, -1]
    discovery: Observed
    test: Observed
    cosine: float | None  # of the two profiles' directions
    switched: np.ndarray | None  # [test item]: the second's state with the first set on, less with it set off


@dataclass(frozen=True)
class Profile:
    name: str
    score: np.ndarray  # [test item]
    variable: np.ndarray  # [test item]: the task label that it was selected for


@dataclass(frozen=True)
class Structure:
    profiles: Sequence[Profile]
    relations: Sequence[Relation]
    groups: Groups = None  # of the test items
    thresholds: Thresholds = field(default_factory=Thresholds)
    seed: int = 0


def gains(relation: Relation) -> tuple[float, np.ndarray]:
    """The coordinated account's one further number, and `[test item]` what it gains over the independent account."""
    seen, unseen = relation.discovery, relation.test
    cells = np.unique(seen.cells)
    centre, scale = seen.nuisances.mean(axis=0), seen.nuisances.std(axis=0)

    def terms(observed: Observed) -> np.ndarray:
        dummies = np.asarray(observed.cells)[:, None] == cells
        return np.column_stack([dummies, (observed.nuisances - centre) / np.where(scale > 0, scale, np.inf)])

    def states(observed: Observed) -> np.ndarray:
        return np.column_stack([observed.first, observed.second]).astype(np.float64)

    fit = np.linalg.lstsq(terms(seen), states(seen))[0]
    first, second = (states(seen) - terms(seen) @ fit).T
    # What the labels explain entirely leaves only rounding, whose ratio would be arbitrary.
    beta = float(first @ second / (first @ first)) if min(first @ first, second @ second) > 1e-9 else 0.0
    beta = beta if beta * relation.sign > 0 else 0.0
    first, second = (states(unseen) - terms(unseen) @ fit).T
    gain = (1 - _LEAST_GAIN) * second**2 - (second - beta * first) ** 2
    # The independent account was never fitted to a new combination of labels, so it cannot lose there.
    return beta, np.where(np.isin(unseen.cells, cells), gain, 0.0)


def judge(structure: Structure) -> Verdict:
    details = IDENTITY | {"preferred": "independent"}
    if fault := non_finite(structure, "the profiles"):
        return Verdict(Outcome.INVALID, fault, details=details)
    checks, rows = _checks(structure)
    findings = [check.finding() for check in checks]
    failed = [finding.id for finding in findings if finding.result is Result.REFUTED]
    details |= {"checks": [check.as_json() for check in checks], "relations": rows}
    notes = ["A profile here is a unit associated with its variable; only a chord study can earn it a name."]
    notes += wording.own_thresholds(structure.thresholds)
    result = worst(check.result for check in checks)
    if result is Result.MET:
        relations = wording.listed(relation.name for relation in structure.relations)
        reason = f"The coordinated account is preferred: on held-out items and under intervention, {relations}."
        details["preferred"] = "coordinated"
        return Verdict(Outcome.PASS, reason, [], findings, [*notes, wording.NO_ATTRIBUTION], details)
    short = " ".join(finding.note for finding in findings if finding.result is result)
    reason = f"The simpler account, of independent task variables, is preferred. {short}"
    outcome = Outcome.FAIL if failed else Outcome.INCONCLUSIVE
    return Verdict(outcome, reason, failed, findings, [*notes, wording.NO_DISPROOF], details)


def _checks(structure: Structure) -> tuple[list[Check], list[dict[str, Any]]]:
    groups, thresholds = structure.groups, structure.thresholds
    tracked: dict[str, Bound | None] = {}
    for profile in structure.profiles:
        sample = Sample.whole(len(profile.score), groups, structure.seed)
        correlation = bounded(sample.correlation(profile.score, profile.variable))
        tracked[f"correlation of {profile.name} with its variable"] = correlation

    apart: dict[str, Bound | None] = {}
    predicted: dict[str, Bound | None] = {}
    caused: dict[str, Bound | None] = {}
    rows = []
    for relation in structure.relations:
        beta, gain = gains(relation)
        enough = count_units(groups, np.ones(len(gain), dtype=bool)) >= MIN_UNITS
        switched = relation.switched if enough else None
        apart[f"cosine where {relation.name}"] = None if relation.cosine is None else exact(abs(relation.cosine))
        predicted[f"gain if {relation.name}"] = mean_bound(gain, groups) if enough else None
        caused[f"switched effect less half the observed one, if {relation.name}"] = (
            None if switched is None else mean_bound(relation.sign * (switched - beta / 2), groups)
        )
        effect = None if switched is None else spread(mean_bound(switched, groups))
        rows.append({"name": relation.name, "beta": beta, "gain": spread(mean_bound(gain, groups)), "switched": effect})
    return [
        compare("profiles", "each tracks its variable", "method-specific", ">=", thresholds.convergence, tracked),
        compare("distinct", "related profiles differ", "unresolved bundle", "<=", thresholds.collinear, apart),
        compare("prediction", "gain over independent variables", "label only", ">", 0.0, predicted),
        compare("intervention", "switching one moves the other", "non-causal readout", ">", 0.0, caused),
    ], rows
