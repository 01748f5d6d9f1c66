"""The choices made before the seal, as functions of what is on record. Run and verify both call them."""

from collections.abc import Mapping, Sequence

import numpy as np

from defeater.record.measurement import Measurement
from defeater.record.record import Step
from defeater.rules.controls import draw_controls
from defeater.rules.effects import Cells
from defeater.rules.steering import admissible
from defeater.rules.verdict import Finding, Halt, Outcome, Result
from defeater.study.item import Item
from defeater.study.rule import Rule

MAX_UNEXPLAINED = 0.5
MAX_ROUNDING = 0.5  # past this, the edit that lands is more noise than feature
# The positive control has doses of its own: it tests the harness, whatever the study declares for the feature.
POSITIVE_DOSES = (0.05, 0.2, 0.8)


def not_finite(what: str) -> Halt:
    finding = Finding("V", "validity", Result.REFUTED, needs="every value is finite", note=what)
    return Halt(Outcome.INVALID, f"{what} Try a dtype with more range, or a smaller dose.", finding)


def checked_site(load: Step, declared: str) -> str:
    if not load["norm"]:
        raise not_finite("The unsteered activations are not finite, or are zero.")
    return loaded_site(load["unexplained"]) if load["unexplained"] else declared


def loaded_site(unexplained: Mapping[str, float | None]) -> str:
    """The load check: of the site's output and its update, the one that the SAE reconstructs better."""
    known = {site: value for site, value in unexplained.items() if value is not None}
    if not known:
        raise not_finite("The unsteered activations are not finite, or do not vary.")
    site = min(known, key=known.__getitem__)
    if known[site] > MAX_UNEXPLAINED:
        finding = Finding("load", "load check", Result.REFUTED, known[site], MAX_UNEXPLAINED, needs="FVU <= 0.5")
        figures = " and ".join(f"{value:.0%} at {name}" for name, value in known.items())
        reason = f"NOT LOADED: of the variance, the SAE leaves unexplained {figures}. It does not describe this site."
        raise Halt(Outcome.NOT_RUN, reason, finding)
    return site


def matched_controls(density: np.ndarray, latents: Sequence[int], count: int, seed: int) -> list[list[int]]:
    """`[control, r]`: in each control, every latent of the feature gives way to one of like density."""
    if not np.isfinite(density).all():
        raise not_finite("The activations of the reference items are not finite.")
    draws = [draw_controls(density, density[latent], latents, count, seed + n) for n, latent in enumerate(latents)]
    if None in draws:
        live = int(np.count_nonzero(np.delete(density, latents)))
        finding = Finding("controls", "live latents", Result.REFUTED, live, count, needs=f">= {count}")
        reason = f"Only {live} other latents fire on the reference items, too few for {count} controls."
        raise Halt(Outcome.NOT_RUN, reason, finding)
    return np.transpose(np.array(draws)).tolist()


def dose_arm(name: str, dose: float) -> str:
    return f"{name}@{dose!r}"


def rise(
    measured: Measurement, readout: str, arm: str, items: Sequence[Item], baseline: Measurement | None = None
) -> Cells:
    """An arm's readout less the unsteered one of the same item and seed."""
    with np.errstate(invalid="ignore"):
        values = measured.of(readout, arm).astype(np.float64) - (baseline or measured).of(readout, "unsteered")
    groups, strata = [item.group for item in items], [item.stratum for item in items]
    return Cells(
        values, measured.items, measured.seeds, groups if any(groups) else None, strata if any(strata) else None
    )


def best_dose(effects: Mapping[float, Cells], name: str = "feature") -> float:
    """The one with the largest mean effect; on a tie, the smaller."""
    _refuse_non_finite(effects, f"effect of the {name}")
    return max(sorted(effects), key=lambda dose: effects[dose].values.mean())


def positive_dose(scored: Measurement, items: Sequence[Item], claim: str = "") -> float:
    """In an audit, each `claim` has a positive control and a score of its own."""
    arm, name = (f"positive:{claim}", f"positive control of {claim}") if claim else ("positive", "positive control")
    return best_dose(
        {dose: rise(scored, claim or "score", dose_arm(arm, dose), items) for dose in POSITIVE_DOSES}, name
    )


def sealed_dose(
    effects: Mapping[float, Cells], collateral: Mapping[float, Cells], rounding: Mapping[float, float], rule: Rule
) -> float:
    _refuse_non_finite(effects, "effect of the feature")
    _refuse_non_finite(collateral, "collateral of the feature")
    gentle = [dose for dose in effects if admissible(collateral[dose], rule)]
    if usable := {dose: effects[dose] for dose in gentle if rounding[dose] <= MAX_ROUNDING}:
        return best_dose(usable)
    least = min(float(cells.values.mean()) for cells in collateral.values())
    reason = f"No dose keeps calibration collateral within {rule.max_collateral:g}; the gentlest gives {least:.3g}."
    if gentle:
        reason = "Every dose within the collateral limit is lost to rounding in the model's dtype."
    needs = f"{'upper bound' if rule.name == 'strict' else 'mean'} <= {rule.max_collateral:g}"
    raise Halt(
        Outcome.NOT_RUN,
        reason,
        Finding("dose", "admissible dose", Result.REFUTED, least, rule.max_collateral, needs=needs),
    )


def _refuse_non_finite(by_dose: Mapping[float, Cells], what: str) -> None:
    for dose, cells in by_dose.items():
        for item, seed in np.argwhere(~np.isfinite(cells.values)):
            where = f"calibration item {cells.items[item]!r}, seed {cells.seeds[seed]}"
            raise not_finite(f"At dose {dose:g}, the {what} is {cells.values[item, seed]} on {where}.")
