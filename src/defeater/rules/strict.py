"""The strict rule: four criteria about the feature and three about the harness, each met, refuted or open."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from defeater.rules.bounds import ALPHA, MIN_UNITS, Bound, by_unit, exceeds, mean_bound, reaches, unit_table
from defeater.rules.effects import Effects
from defeater.rules.sizing import what_would_settle
from defeater.rules.verdict import Finding, Outcome, Result, Verdict
from defeater.study.rule import Rule

VERSION = 1
MIN_CONTROLS = 99  # the fewest among which first place is a one-in-a-hundred event
REVERSE_SHARE = 0.25  # of the effect: the opposite push must be shown to give less
_REFUTING_SHARE = 0.05  # of the controls

NAMES = {
    "S1": "magnitude",
    "S2": "specificity",
    "S3": "direction",
    "S4": "preservation",
    "V1": "zero dose",
    "V2": "positive control",
    "V3": "planted fake",
}


def ranks_first(rivals: int, controls: int, alpha: float = ALPHA) -> bool:
    """Whether an arm that `rivals` of the controls match is rarer among them than alpha."""
    return reaches(alpha, (1 + rivals) / (controls + 1))


def _finding(id: str, result: Result, value: float, threshold: float, needs: str, note: str) -> Finding:
    return Finding(id, NAMES[id], result, value, threshold, needs=needs, note=note)


def _absent(id: str, what: str, threshold: float) -> Finding:
    return Finding(id, NAMES[id], Result.OPEN, None, threshold, note=f"Not given: measure {what} to settle it.")


@dataclass(frozen=True)
class Criteria:
    """The seven criteria of one claim. `alpha` is the level at which S1 to S4 are met."""

    effects: Effects
    rule: Rule
    alpha: float = ALPHA

    def all(self) -> list[Finding]:
        about_feature = self.magnitude(), self.specificity(), self.direction(), self.preservation()
        return [*about_feature, self.zero_dose(), self.positive_control(), self.planted_fake()]

    @cached_property
    def means(self) -> dict[str, float]:
        """Each arm's effect, with the items of a group counted as one."""
        arms = self.effects.arms
        by_item = np.array([arm.effect.values for arm in arms], dtype=np.float64).mean(axis=2)
        means = by_unit(by_item.T, self.effects.feature.effect.groups).mean(axis=0)
        return dict(zip((arm.name for arm in arms), means.tolist(), strict=True))

    @cached_property
    def _control_means(self) -> np.ndarray:
        return np.concatenate([[self.means[arm.name] for arm in self.effects.controls], self.effects.control_means])

    @property
    def _planned(self) -> int:
        return self.effects.planned_controls or len(self._control_means)

    @property
    def _tolerance(self) -> float:
        return self.rule.zero_tolerance

    def rivals(self, name: str) -> int:
        """How many controls do as well as that arm."""
        mean = self.means[name]
        return len(self._control_means) - int(np.count_nonzero(exceeds(mean, self._control_means)))

    def _bounded(self, finding: Finding, bound: Bound, table: np.ndarray, margin: float) -> Finding:
        """Add the bounds, hold back a result met on too few units, and say what would settle an open one."""
        finding = replace(finding, lower=bound.lower, upper=bound.upper)
        if finding.result is Result.MET and len(table) < MIN_UNITS:
            note = f"It holds on {len(table)} units, but {MIN_UNITS} are needed to rule out rare backfires."
            return replace(finding, result=Result.OPEN, note=note)
        if finding.result is Result.OPEN:
            remedy = what_would_settle(table, margin, self.alpha)
            return replace(finding, note=f"Its bounds lie either side of the limit. {remedy}")
        return finding

    def magnitude(self) -> Finding:
        table, minimum = unit_table(self.effects.feature.effect), self.rule.min_effect
        bound = mean_bound(table, alpha=self.alpha)
        result = bound.at_least(minimum)
        note = f"The effect is {bound.mean:.3g}, {'below' if result is Result.REFUTED else 'against'} a minimum of"
        finding = _finding("S1", result, bound.mean, minimum, f"lower bound >= {minimum:g}", f"{note} {minimum:g}.")
        return self._bounded(finding, bound, table, bound.mean - minimum)

    def specificity(self) -> Finding:
        measured, planned = len(self._control_means), self._planned
        if not planned:
            return _absent("S2", f"{MIN_CONTROLS} control arms", self.alpha)
        rivals = self.rivals(self.effects.feature.name)
        needs = f"share of arms at or above the feature <= {self.alpha:.3g}"
        note = f"{rivals} of {measured} controls do as well as the feature."
        if rivals > _REFUTING_SHARE * planned:
            result = Result.REFUTED
        elif measured < planned:
            note = f"The run stopped after {measured} of {planned} controls."
            return Finding("S2", NAMES["S2"], Result.NOT_MEASURED, None, self.alpha, needs=needs, note=note)
        elif ranks_first(rivals, planned, self.alpha):
            result = Result.MET
        else:
            result = Result.OPEN
            note += f" Meeting it takes {round((1 + rivals) / self.alpha) - 1} controls with no more that do."
        return _finding("S2", result, (1 + rivals) / (planned + 1), self.alpha, needs, note)

    def direction(self) -> Finding:
        """Damage raises a score whichever way the push goes, though seldom by the same amount.

        So the opposite push must be shown to give under a quarter of the effect, and must not be shown to raise the
        score at all. The first clause guards noisy data and the second precise data.
        """
        if (arm := self.effects.one("reverse")) is None:
            return _absent("S3", "a reverse arm (the feature at the opposite dose)", 0.0)
        effect = self.effects.feature.effect
        reverse = unit_table(arm.effect.values, effect.groups)
        table = REVERSE_SHARE * unit_table(effect) - reverse
        bound, opposite = mean_bound(table, alpha=self.alpha), mean_bound(reverse)
        result, note = bound.above(0.0), f"The opposite push moves the score by {opposite.mean:+.3g}."
        if opposite.lower > self._tolerance:
            result = Result.REFUTED
            note = f"The opposite push raises the score too, by {opposite.mean:.3g}, as damage does."
        needs = f"lower bound of effect/4 - reverse > 0, and reverse not shown above {self._tolerance:g}"
        return self._bounded(_finding("S3", result, bound.mean, 0.0, needs, note), bound, table, bound.mean)

    def preservation(self) -> Finding:
        limit = self.rule.max_collateral
        if (collateral := self.effects.feature.collateral) is None:
            return _absent("S4", "the feature's collateral", limit)
        table = unit_table(collateral)
        bound = mean_bound(table, alpha=self.alpha)
        result = bound.at_most(limit)
        note = f"Collateral is {bound.mean:.3g}, {'above' if result is Result.REFUTED else 'against'} a limit of"
        finding = _finding("S4", result, bound.mean, limit, f"upper bound <= {limit:g}", f"{note} {limit:g}.")
        return self._bounded(finding, bound, table, limit - bound.mean)

    def zero_dose(self) -> Finding:
        if (arm := self.effects.one("zero")) is None:
            return _absent("V1", "a zero arm (the whole edit at dose 0)", self._tolerance)
        drift = float(unit_table(np.abs(arm.effect.values), arm.effect.groups).mean())
        result = Result.MET if reaches(self._tolerance, drift) else Result.REFUTED
        note = f"An edit of dose 0 moves the score by {drift:.3g}."
        return _finding("V1", result, drift, self._tolerance, f"mean absolute effect <= {self._tolerance:g}", note)

    def positive_control(self) -> Finding:
        if (arm := self.effects.one("positive")) is None:
            return _absent("V2", "a positive arm (an edit known to raise the score)", self._tolerance)
        mean = self.means[arm.name]
        result = Result.MET if self._tolerance < mean < np.inf else Result.REFUTED
        note = f"An edit known to raise the score moves it by {mean:+.3g}."
        return _finding("V2", result, mean, self._tolerance, f"effect > {self._tolerance:g}", note)

    def planted_fake(self) -> Finding:
        minimum = self.rule.min_effect
        if (arm := self.effects.one("planted")) is None:
            return _absent("V3", "a planted arm (a random direction)", minimum)
        mean, rivals, measured = self.means[arm.name], self.rivals(arm.name), len(self._control_means)
        note = f"A random direction moves the score by {mean:+.3g}"
        if exceeds(minimum, mean):
            result, note = Result.MET, f"{note}."
        elif not self._planned:
            result, note = Result.OPEN, f"{note}, and there are no controls to rank it among."
        elif not ranks_first(rivals, self._planned):
            result, note = Result.MET, f"{note}, but does not stand out among the controls."
        elif measured < self._planned:
            result, note = Result.NOT_MEASURED, f"{note}; the run stopped before it was ranked."
        else:
            result, note = Result.REFUTED, f"{note} and beats the controls, so this harness would pass anything."
        return _finding("V3", result, mean, minimum, f"effect < {minimum:g}, or not specific", note)


def conclude(findings: list[Finding]) -> tuple[Outcome, str]:
    refuted = [finding for finding in findings if finding.result is Result.REFUTED]
    if invalid := [finding for finding in refuted if finding.id.startswith("V")]:
        return Outcome.INVALID, f"The harness failed its own checks, so the claim is untested. {_notes(invalid)}"
    if refuted:
        return Outcome.FAIL, _notes(refuted)
    if unsettled := [finding for finding in findings if finding.result is not Result.MET]:
        return Outcome.INCONCLUSIVE, " ".join(f"{f.id} ({f.name}) is open. {f.note}" for f in unsettled)
    effect = f"The edit raises the score by {findings[0].value:.3g} (at least {findings[0].lower:.3g})"
    return Outcome.PASS, f"{effect}, beats its controls, depends on its sign and keeps collateral within the limit."


def _notes(findings: list[Finding]) -> str:
    return " ".join(finding.note for finding in findings)


def assumptions(units: int) -> list[str]:
    """What these data could not have revealed."""
    return [
        f"Assumes that no large backfire is rarer than about 3 in {units} items; one that rare could go unseen.",
        "Assumes that items with no shared group are independent, and that nothing was chosen on them.",
        "Damage that only this sign of the push causes looks like an effect; the collateral measure alone bounds it.",
    ]


def judge(effects: Effects, rule: Rule) -> Verdict:
    criteria = Criteria(effects, rule)
    findings = criteria.all()
    outcome, reason = conclude(findings)
    table = unit_table(effects.feature.effect)
    failed = [finding.id for finding in findings if finding.result is Result.REFUTED]
    notes = assumptions(len(table)) if outcome is Outcome.PASS else []
    details = {"units": len(table), "rivals": criteria.rivals(effects.feature.name), "arm_effects": criteria.means}
    return Verdict(outcome, reason, failed, findings, notes, details)


def is_settled(effects: Effects, rule: Rule) -> bool:
    """Whether more controls could not change the outcome. The other arms must all be there already."""
    findings = Criteria(effects, rule).all()
    outcome, fake = conclude(findings)[0], findings[-1]
    return outcome is Outcome.INVALID or (outcome is Outcome.FAIL and fake.result is not Result.NOT_MEASURED)
