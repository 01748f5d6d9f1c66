"""The classic lab's gates: five plain values with no bounds. They judge the lab alone, for comparison."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from defeater.rules.gates.invariance import orthonormal, overlap
from defeater.rules.gates.statistics import standardised

THRESHOLDS = {
    "convergent": 0.55,
    "discriminant_margin": 0.15,
    "counterfactual": 0.40,
    "intervention_effect": 0.10,
    "stability": 0.70,
}


def _correlations(score: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    return np.array([standardised(score) @ standardised(indicator) / len(score) for indicator in indicators])


def measures(
    target: str,
    scores: tuple[np.ndarray, np.ndarray],
    indicators: tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]],
    effect: float,
    bases: Sequence[np.ndarray],
) -> dict[str, float]:
    """Each pair is the confirmatory and the counterfactual regime. `effect` is in standard deviations of the output."""
    confirmed = {construct: _correlations(scores[0], readings) for construct, readings in indicators[0].items()}
    convergent = confirmed.pop(target).mean()
    overlaps = np.array([overlap(a, b) for a, b in combinations(map(orthonormal, bases), 2)])
    values = (
        convergent,
        convergent - max(np.abs(others).mean() for others in confirmed.values()),
        _correlations(scores[1], indicators[1][target]).mean(),
        abs(effect),
        (np.sqrt(overlaps) if len(bases[0]) == 1 else overlaps).mean(),
    )
    return dict(zip(THRESHOLDS, map(float, values), strict=True))


def failed_gates(values: Mapping[str, float], translated: bool) -> list[str]:
    missed = [measure.split("_")[0] for measure, least in THRESHOLDS.items() if not values[measure] >= least]
    return missed if translated else ["translation", *missed]
