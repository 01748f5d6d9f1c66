"""Gate 3: the unit is apart from each of its rivals, both in activation and under intervention."""

import numpy as np

from defeater.rules.bounds import Bound, mean_bound
from defeater.rules.gates.checks import Gate, compare, exact, spread
from defeater.rules.gates.evidence import Discrimination, Rival
from defeater.rules.gates.statistics import MIN_CELL, Sample, bounded, consensus, count_units
from defeater.study.gates import Failure, Thresholds


def discrimination(evidence: Discrimination | None, thresholds: Thresholds, seed: int) -> Gate:
    opposed: dict[str, Bound | None] = {}
    margins: dict[str, Bound | None] = {}
    cosines: dict[str, Bound | None] = {}
    leads: dict[str, Bound | None] = {}
    failures: dict[str, Failure] = {}
    rivals = []
    for rival in evidence.rivals if evidence and evidence.indicators else ():
        assert evidence
        correlations, margin, failure = _in_activation(evidence, rival, thresholds, seed)
        named = {f"correlation with {name} on items opposed to {rival.name}": b for name, b in correlations.items()}
        opposed |= named
        margins[f"margin over {rival.name}"] = margin
        failures |= dict.fromkeys([*named, f"margin over {rival.name}"], failure)
        cosine = None if rival.cosine is None else abs(rival.cosine)
        cosines[f"cosine with {rival.name}"] = None if cosine is None else exact(cosine)

        lead = f"half the effect less that of {rival.name}"
        effect, leads[lead] = _under_intervention(evidence, rival)
        # A unit that cannot outdo a rival which does nothing is idle, not entangled.
        failures[lead] = "unresolved bundle" if effect and effect.lower > 0 else "non-causal readout"
        weakest = min((bound for bound in correlations.values() if bound), key=lambda b: b.mean, default=None)
        figures = {"margin": margin, "opposed": weakest, "effect": effect}
        rivals.append({"name": rival.name, "cosine": cosine} | {k: b and spread(b) for k, b in figures.items()})

    bundle: Failure = "unresolved bundle"
    checks = [
        compare("discrimination.opposed", "opposed items", bundle, ">=", thresholds.opposed, opposed, failures),
        compare("discrimination.margin", "margin over rivals", bundle, ">=", thresholds.margin, margins, failures),
        compare("discrimination.direction", "rivals' directions", bundle, "<=", thresholds.collinear, cosines),
        compare("discrimination.effect", "rivals' effects", bundle, ">", 0.0, leads, failures),
    ]
    return Gate("discrimination", checks, {"rivals": rivals})


def _in_activation(
    evidence: Discrimination, rival: Rival, thresholds: Thresholds, seed: int
) -> tuple[dict[str, Bound | None], Bound | None, Failure]:
    """Each indicator's correlation on the opposed items, the margin over the rival, and what a miss would mean."""
    score, groups = evidence.score, evidence.groups
    if min(count_units(groups, side) for side in (rival.opposed, ~rival.opposed)) < MIN_CELL:
        return dict.fromkeys(evidence.indicators), None, "unresolved bundle"
    sample = Sample(rival.opposed, groups, seed)
    opposed = {name: bounded(sample.correlation(score, values)) for name, values in evidence.indicators.items()}

    pooled = Sample.whole(len(score), groups, seed)
    balanced = (pooled.weights(rival.opposed) + pooled.weights(~rival.opposed)) / 2
    with_target = pooled.correlation(score, consensus(evidence.indicators), balanced)
    with_rival = np.abs(pooled.correlation(score, rival.values, balanced))

    failure: Failure = "method-specific"  # it follows neither
    if min(bound.upper for bound in opposed.values()) < 0:
        failure = "lexical association"
    elif bounded(with_rival).lower > thresholds.margin:
        failure = "unresolved bundle"
    return {**opposed}, bounded(with_target - with_rival), failure


def _under_intervention(evidence: Discrimination, rival: Rival) -> tuple[Bound | None, Bound | None]:
    """The rival's effect, and the unit's lead over it."""
    if evidence.effect is None or rival.effect is None:
        return None, None
    # Which end of a rival counts as high is arbitrary, so a push that lowers the outcome counts as much.
    effect = rival.effect if rival.effect.mean() >= 0 else -rival.effect
    return mean_bound(effect, evidence.groups), mean_bound(evidence.effect / 2 - effect, evidence.groups)
