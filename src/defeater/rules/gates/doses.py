"""The dose curve of gate 4, which is judged only inside the range where the model is undamaged."""

from itertools import pairwise
from typing import Any

import numpy as np

from defeater.rules.bounds import mean_bound
from defeater.rules.gates.checks import Case, Check, exact, spread, unmeasured, worst
from defeater.rules.gates.evidence import Doses, Groups
from defeater.rules.verdict import Result
from defeater.study.gates import Thresholds

MIN_DOSES = 2  # in each direction


def _health(collateral: np.ndarray, answer_mass: float, reconstruction: float, thresholds: Thresholds) -> Result:
    limits = [
        mean_bound(collateral).at_most(thresholds.max_collateral),
        exact(answer_mass).at_least(thresholds.answer_mass),
        exact(reconstruction).at_most(thresholds.reconstruction),
    ]
    return worst(limits)


def undamaged(collateral: np.ndarray, answer_mass: float, reconstruction: float, thresholds: Thresholds) -> bool:
    """Whether one dose leaves unrelated items, the task's answers and the SAE's fit within their limits."""
    return _health(collateral, answer_mass, reconstruction, thresholds) is Result.MET


def dose_checks(curve: Doses | None, groups: Groups, thresholds: Thresholds) -> tuple[list[Check], dict[str, Any]]:
    span: list[Case] = [unmeasured(f"{MIN_DOSES} doses in each direction, the sealed one among them")]
    steps: list[Case] = []
    note, details = "", {}
    if curve and _is_complete(curve):
        health = _health_outwards(curve, thresholds)
        pulled = max(dose for dose in curve.doses if dose < 0)
        span = [Case(f"dose {dose:g}", health[dose], exact(dose)) for dose in (curve.sealed, pulled)]
        effects = dict(zip(curve.doses, curve.effect, strict=True)) | {0.0: np.zeros(curve.effect.shape[1])}
        inside = sorted([0.0, *(dose for dose in curve.doses if health[dose] is Result.MET)])
        for low, high in pairwise(inside):
            rise = mean_bound(effects[high] - effects[low], groups)
            result = Result.MET if rise.upper >= 0 else Result.REFUTED
            steps.append(Case(f"rise from dose {low:g} to {high:g}", result, rise, rise.upper))
        damaged = [dose for dose in curve.doses if health[dose] is not Result.MET]
        onset = {
            "below": max((dose for dose in damaged if dose < 0), default=None),
            "above": min((dose for dose in damaged if dose > 0), default=None),
        }
        starts = " and ".join(f"{dose:g}" for dose in onset.values() if dose is not None)
        note = f"Damage starts at dose {starts}." if starts else "No dose that was tried does damage."
        note += f" The sealed dose is {curve.sealed:g}."
        details = {"doses": _rows(curve, health, groups), "damage_starts": onset}
    needs = "the sealed dose and a negative one are undamaged"
    checks = [
        Check("intervention.damage", "undamaged range", "forced", needs, None, span, note),
        Check("intervention.doses", "graded response", "forced", "upper bound of each rise >= 0", 0.0, steps),
    ]
    return checks, details


def _is_complete(curve: Doses) -> bool:
    up, down = ({dose for dose in curve.doses if sign * dose > 0} for sign in (1, -1))
    return min(len(up), len(down)) >= MIN_DOSES and curve.sealed in up


def _health_outwards(curve: Doses, thresholds: Thresholds) -> dict[float, Result]:
    """A dose beyond a damaged one is damaged too, however it reads."""
    readings = zip(curve.doses, curve.collateral, curve.answer_mass, curve.reconstruction, strict=True)
    own = {dose: _health(collateral, mass, error, thresholds) for dose, collateral, mass, error in readings}
    return {dose: worst(own[nearer] for nearer in own if min(0, dose) <= nearer <= max(0, dose)) for dose in own}


def _rows(curve: Doses, health: dict[float, Result], groups: Groups) -> list[dict[str, Any]]:
    return [
        {
            "dose": float(curve.doses[index]),
            **spread(mean_bound(curve.effect[index], groups)),
            "collateral": float(curve.collateral[index].mean()),
            "answer_mass": float(curve.answer_mass[index]),
            "reconstruction": float(curve.reconstruction[index]),
            "undamaged": health[curve.doses[index]] is Result.MET,
        }
        for index in np.argsort(curve.doses)
    ]
