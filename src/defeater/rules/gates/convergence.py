"""Gate 2: indicators that share no evidence agree with the unit, in every wording, with few silent cases."""

import numpy as np

from defeater.rules.bounds import Bound
from defeater.rules.gates.checks import Check, Gate, compare
from defeater.rules.gates.evidence import Convergence, Mentions
from defeater.rules.gates.statistics import MIN_CELL, Sample, bounded, consensus, count_units, share, standardised
from defeater.study.gates import Thresholds

MIN_INDICATORS = 3
FACETS = ("domain", "paraphrase")


def convergence(evidence: Convergence | None, thresholds: Thresholds, seed: int) -> Gate:
    evidence = evidence if evidence and evidence.indicators else None
    checks = [
        _indicators(evidence, thresholds, seed),
        _facets(evidence, thresholds, seed),
        _mentions(evidence.mentions if evidence else None, thresholds, seed),
        _absorption(evidence, thresholds, seed),
    ]
    return Gate("convergence", checks)


def _indicators(evidence: Convergence | None, thresholds: Thresholds, seed: int) -> Check:
    bounds: dict[str, Bound | None] = {}
    if evidence:
        sample = Sample.whole(len(evidence.score), evidence.groups, seed)
        for name, values in evidence.indicators.items():
            bounds[f"correlation with {name}"] = bounded(sample.correlation(evidence.score, values))
    if len(bounds) < MIN_INDICATORS:
        bounds[f"{MIN_INDICATORS} indicators"] = None
    return compare("convergence.indicators", "indicators", "method-specific", ">=", thresholds.convergence, bounds)


def _facets(evidence: Convergence | None, thresholds: Thresholds, seed: int) -> Check:
    facets = evidence.facets if evidence else {}
    bounds: dict[str, Bound | None] = {f"two of {f}": None for f in FACETS if len(set(facets.get(f, ()))) < 2}
    if evidence:
        for facet, by_item in facets.items():
            levels = np.asarray(by_item)
            for level in dict.fromkeys(by_item):
                sample = Sample(levels == level, evidence.groups, seed)
                for name, values in evidence.indicators.items():
                    correlation = sample.correlation(evidence.score, values)
                    bounds[f"correlation with {name} in {facet} {level!r}"] = bounded(correlation)
    return compare("convergence.facets", "domains and paraphrases", "method-specific", ">=", thresholds.within, bounds)


def _mentions(mentions: Mentions | None, thresholds: Thresholds, seed: int) -> Check:
    gap = None
    if mentions:
        sides = mentions.relevant, ~mentions.relevant
        if min(count_units(mentions.groups, side) for side in sides) >= MIN_CELL:
            sample = Sample.whole(len(mentions.score), mentions.groups, seed)
            score = standardised(mentions.score)
            gap = bounded(sample.mean(score, sides[0]) - sample.mean(score, sides[1]))
    bounds = {"rise in standard deviations where the words matter": gap}
    return compare("convergence.mentions", "mere mention", "lexical association", ">=", thresholds.effect, bounds)


def _absorption(evidence: Convergence | None, thresholds: Thresholds, seed: int) -> Check:
    silent = None
    if evidence and (quarter := len(evidence.score) // 4):
        # Ties are broken at random, as the order of a table could otherwise pick the clear cases.
        order = np.lexsort((np.random.default_rng(seed).random(len(evidence.score)), consensus(evidence.indicators)))
        clear = np.zeros(len(order), dtype=bool)
        clear[order[-quarter:]] = True
        silent = share(evidence.score <= np.median(evidence.score[order[:quarter]]), clear, evidence.groups)
    bounds = {"share of clear cases on which the unit is silent": silent}
    return compare("convergence.absorption", "absorption", "absorbed", "<=", thresholds.absorption, bounds)
