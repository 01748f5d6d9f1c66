"""The steering rules as a protocol sees them, whichever one the study names."""

from dataclasses import replace
from typing import Any

import numpy as np

from defeater.rules import classic, strict
from defeater.rules.bounds import MIN_UNITS, mean_bound, reaches
from defeater.rules.effects import Cells, Effects
from defeater.rules.verdict import Finding, Outcome, Result, Verdict
from defeater.study.rule import Rule

VERSIONS = {"strict": strict.VERSION, "classic": classic.VERSION}


def identify(rule: Rule) -> dict[str, Any]:
    """The details by which every verdict names its rule."""
    return {"rule": rule.name, "rule_version": VERSIONS[rule.name]}


@np.errstate(over="ignore", invalid="ignore")
def judge(effects: Effects, rule: Rule) -> Verdict:
    if fault := non_finite(effects):
        reason = f"{fault} A value that is not a number can be neither averaged nor dropped."
        finding = Finding("V", "validity", Result.REFUTED, needs="every value is finite", note=fault)
        return Verdict(Outcome.INVALID, reason, ["V"], [finding], details=identify(rule))
    verdict = (strict.judge if rule.name == "strict" else classic.judge)(effects, rule)
    return replace(verdict, details=identify(rule) | verdict.details | {"per_seed": _per_seed(effects)})


@np.errstate(over="ignore", invalid="ignore")
def is_settled(effects: Effects, rule: Rule) -> bool:
    """Whether the controls not yet measured can be skipped. Ask only once the other arms are all there."""
    return rule.name == "strict" and (bool(non_finite(effects)) or strict.is_settled(effects, rule))


def admissible(collateral: Cells, rule: Rule) -> bool:
    """Whether a dose's calibration collateral is within the limit."""
    level = mean_bound(collateral).upper if rule.name == "strict" else float(np.mean(collateral.values, dtype=float))
    return reaches(rule.max_collateral, level)


def obstacles(rule: Rule, units: int, collateral_units: int, controls: int, seeds: int) -> list[tuple[str, str, str]]:
    """Why a study of this size could never pass, as (field, cause, fix)."""
    if rule.name == "classic":
        sizes = [
            ("items.test", units * seeds, classic.MIN_CELLS, "pairs of a test item and a seed"),
            ("controls.count", controls, 1, "controls"),
        ]
    else:
        sizes = [
            ("items.test", units, MIN_UNITS, "independent test items (a group counts once)"),
            ("items.reference", collateral_units, MIN_UNITS, "independent held-out items for collateral"),
            ("controls.count", controls, strict.MIN_CONTROLS, "controls"),
        ]
    return [
        (field, f"the {rule.name} rule cannot pass with {have} {what}", f"Give it at least {need}.")
        for field, have, need, what in sizes
        if have < need
    ]


def non_finite(effects: Effects) -> str:
    """A sentence that names the first value which is NaN or infinite, or nothing."""
    measured = [
        (arm.name, what, cells)
        for arm in effects.arms
        for what, cells in (("effect", arm.effect), ("collateral", arm.collateral))
        if cells
    ]
    if not np.isfinite(effects.control_means).all():
        return "A control of the shared bank has a mean effect that is not finite."
    if np.isfinite(np.concatenate([cells.values for *_, cells in measured], axis=None)).all():
        return ""
    name, what, cells = next(entry for entry in measured if not np.isfinite(entry[2].values).all())
    item, seed = np.argwhere(~np.isfinite(cells.values))[0]
    where = f"item {cells.items[item]!r}, seed {cells.seeds[seed]}"
    return f"The {what} of arm {name!r} is {cells.values[item, seed]} on {where}."


def _per_seed(effects: Effects) -> dict[str, list[dict[str, Any]]]:
    """The feature's figures in each seed, or in each stratum where those stand in for seeds."""

    def figures(cells: Cells) -> list[dict[str, Any]]:
        names, index = classic.replicates(cells)
        means = np.bincount(index, np.ravel(cells.values)) / np.bincount(index)
        return [{"name": name, "mean": mean} for name, mean in zip(names, means.tolist(), strict=True)]

    feature = effects.feature
    return {"effect": figures(feature.effect), "collateral": figures(feature.collateral) if feature.collateral else []}
