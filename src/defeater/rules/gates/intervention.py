"""Gate 4: editing the unit changes the outcome as predicted, only after the cue, and without forcing it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from defeater.rules import steering
from defeater.rules.bounds import Bound, mean_bound
from defeater.rules.gates.checks import Case, Check, Gate, compare, exact, spread, unmeasured, worst
from defeater.rules.gates.doses import dose_checks
from defeater.rules.gates.evidence import Ablation, Groups, Intervention, Patch
from defeater.rules.verdict import Finding, Outcome, Result
from defeater.study.gates import Failure, Thresholds
from defeater.study.rule import Rule

BASELINES = ("probe", "mean difference")
_AS_WELL = 0.9  # a baseline does as well unless it is shown to give less than this share of the unit's effect


def steering_rule(unsteered: np.ndarray, thresholds: Thresholds) -> Rule:
    """The strict rule, with its least effect in units of the unsteered outcome's spread."""
    least = max(thresholds.effect * float(np.std(unsteered, ddof=1)), float(np.finfo(np.float32).eps))
    return Rule(min_effect=least, max_collateral=thresholds.max_collateral)


def intervention(evidence: Intervention | None, thresholds: Thresholds) -> Gate:
    evidence = evidence or Intervention(unsteered=np.arange(2.0))
    rule, groups = steering_rule(evidence.unsteered, thresholds), evidence.groups
    verdict = evidence.steering and steering.judge(evidence.steering, rule)
    findings = verdict.criteria if verdict else []
    moves = any(finding.id == "S1" and finding.result is Result.MET for finding in findings)
    strict = [_criterion(finding, moves) for finding in findings]
    course = [(patch, mean_bound(patch.effect, groups)) for patch in evidence.patches]
    graded, curve = dose_checks(evidence.doses, groups, thresholds)
    # What counts as no effect before the cue cannot count as one after it, however precisely it is measured.
    negligible = rule.min_effect / 2
    checks = [
        *(strict or [Check("intervention.steering", "steering", "non-causal readout", "the strict rule", None, [])]),
        *_ablation(evidence.ablation, groups, negligible),
        *_timing(course, negligible),
        *graded,
        _baselines(evidence),
    ]
    details = {
        "time_course": [
            {"position": patch.position, "timing": patch.timing, "declared": patch.declared, **spread(bound)}
            for patch, bound in course
        ],
        "baselines": [{"name": name, **spread(mean_bound(d, groups))} for name, d in evidence.baselines.items()],
        **curve,
    }
    fault = verdict.reason if verdict and verdict.outcome is Outcome.INVALID else ""
    return Gate(
        "intervention", checks, details, fault, [*_matched_by_means(evidence), *(verdict.notes if verdict else [])]
    )


def _criterion(finding: Finding, moves: bool) -> Check:
    bound = exact(np.nan if finding.value is None else finding.value)
    if finding.lower is not None and finding.upper is not None:
        bound = replace(bound, lower=finding.lower, upper=finding.upper)
    # The strict rule calls a criterion open when its arm is absent.
    result = Result.NOT_MEASURED if finding.result is Result.OPEN and finding.value is None else finding.result
    # An edit that moves nothing has no direction either, which is no sign of force.
    failure: Failure = "forced" if finding.id == "S4" or (finding.id == "S3" and moves) else "non-causal readout"
    cases = [Case(finding.name, result, bound)]
    return Check(
        f"intervention.{finding.id}", finding.name, failure, finding.needs, finding.threshold, cases, finding.note
    )


def _ablation(ablation: Ablation | None, groups: Groups, negligible: float) -> list[Check]:
    lost = restored = None
    if ablation:
        lost = mean_bound(ablation.lost, groups)
        if ablation.restored is not None:
            restored = mean_bound(ablation.restored - ablation.lost / 2, groups)
    idle: Failure = "non-causal readout"
    return [
        compare("intervention.ablation", "ablation", idle, ">", negligible, {"outcome lost on ablation": lost}),
        compare("intervention.restoration", "restoration", idle, ">", 0.0, {"restored less half the loss": restored}),
    ]


def _timing(course: Sequence[tuple[Patch, Bound]], limit: float) -> list[Check]:
    early = [
        Case(
            f"patch at {patch.position}",
            worst([bound.at_least(-limit), bound.at_most(limit)]),
            bound,
            limit - max(bound.upper, -bound.lower),
        )
        for patch, bound in course
        if patch.timing == "before"
    ]
    declared = {f"patch at {p.position}": bound for p, bound in course if p.declared and p.timing != "before"}
    return [
        Check("intervention.before", "patch before the cue", "forced", f"bounds within ±{limit:.3g}", limit, early),
        compare("intervention.patch", "patch from the cue on", "non-causal readout", ">", limit, declared),
    ]


def _baselines(evidence: Intervention) -> Check:
    """They must be there for the reader to weigh; how they do decides nothing."""
    effects = {name: float(effect.mean()) for name, effect in evidence.baselines.items()}
    cases = [Case(name, Result.MET) if name in effects else unmeasured(name) for name in BASELINES]
    listed = ", ".join(f"{name} {effect:.3g}" for name, effect in effects.items())
    note = f"Effects at the same dose: {listed}." if effects.keys() >= set(BASELINES) else ""
    return Check("intervention.baselines", "baselines", "non-causal readout", "reported, not judged", None, cases, note)


def _matched_by_means(evidence: Intervention) -> list[str]:
    if not evidence.steering or (plain := evidence.baselines.get("mean difference")) is None:
        return []
    own = evidence.steering.feature.effect.values.mean(axis=1)
    if mean_bound(plain, evidence.groups).lower <= 0 or mean_bound(_AS_WELL * own - plain, evidence.groups).lower > 0:
        return []
    return [
        f"A plain mean-difference direction does as well as the SAE's unit (effect {plain.mean():.3g} against "
        f"{own.mean():.3g} at the same dose), so this result owes nothing to the SAE."
    ]
