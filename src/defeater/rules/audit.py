"""Many steering claims under the strict rule, with the share of false passes held down (Benjamini-Hochberg)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from defeater.rules import steering
from defeater.rules.bounds import ALPHA
from defeater.rules.effects import Effects
from defeater.rules.strict import MIN_CONTROLS, Criteria, conclude
from defeater.rules.verdict import Outcome, Result, Verdict
from defeater.study.rule import Rule

_MOST_DEFAULT_CONTROLS = 399


def default_controls(labels: int, rate: float) -> int:
    """Enough for a lone true label to stand out, while that stays affordable."""
    return min(max(math.ceil(round(labels / rate, 6)) - 1, MIN_CONTROLS), _MOST_DEFAULT_CONTROLS)


def fewest_in_reach(labels: int, controls: int, rate: float) -> int:
    """Labels pass this many at a time or not at all: a rank among the controls is no finer than that."""
    return math.ceil(round(labels / (rate * (controls + 1)), 6))


def _level(passing: int, labels: int, rate: float) -> float:
    return min(ALPHA, max(passing, 1) * rate / labels)


def _passes(effects: Effects, rule: Rule, alpha: float) -> bool:
    criteria = Criteria(effects, rule, alpha)
    # Specificity is the cheapest to judge, and most labels stop there.
    return criteria.specificity().result is Result.MET and conclude(criteria.all())[0] is Outcome.PASS


@np.errstate(over="ignore", invalid="ignore")
def discoveries(claims: Sequence[Effects], rule: Rule, labels: int, rate: float) -> list[int]:
    """The largest set of k claims that all pass at level `k * rate / labels`. Labels that were not run count too."""
    passing, alpha = list(range(len(claims))), math.inf
    while passing and (level := _level(len(passing), labels, rate)) < alpha:
        alpha = level
        passing = [at for at in passing if _passes(claims[at], rule, alpha) and not steering.non_finite(claims[at])]
    return passing


@np.errstate(over="ignore", invalid="ignore")
def judge(claims: Sequence[Effects], rule: Rule, labels: int, rate: float) -> tuple[list[Verdict], float]:
    """Each claim's verdict, and the level at which criteria were met. Refutation and validity keep the usual level."""
    alpha = _level(len(discoveries(claims, rule, labels, rate)), labels, rate)
    verdicts = []
    for effects in claims:
        verdict = steering.judge(effects, rule)
        if verdict.outcome in (Outcome.PASS, Outcome.INCONCLUSIVE):
            findings = Criteria(effects, rule, alpha).all()
            outcome, reason = conclude(findings)
            verdict = replace(verdict, outcome=outcome, reason=reason, criteria=findings)
        verdicts.append(verdict)
    return verdicts, alpha


def overall(outcomes: Sequence[Outcome]) -> Outcome:
    """PASS if any label survives, FAIL if every one that could be tested is refuted."""
    ranked = Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL, Outcome.INVALID
    return next((outcome for outcome in ranked if outcome in outcomes), Outcome.NOT_RUN)
