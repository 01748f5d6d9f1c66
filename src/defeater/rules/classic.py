"""The classic rule: five criteria on plain means, which the feature must meet and a planted fake must not."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from defeater.errors import InputError
from defeater.rules.bounds import exceeds, reaches
from defeater.rules.effects import Cells, Effects, MeasuredArm
from defeater.rules.verdict import Finding, Outcome, Result, Verdict
from defeater.study.rule import Rule

VERSION = 1
FLIPS = 10_000
SHUFFLES = 1_000
MAX_P = 0.01
MAX_PASSING_SHUFFLES = 10
MIN_CELLS = 7  # with fewer, even the best sign pattern has p above 0.01
_CELLS_A_BLOCK = 512  # bounds the memory that sign patterns take

NAMES = {
    "P1": "magnitude",
    "P2": "specificity",
    "P3": "shuffle",
    "P4": "seed robustness",
    "P5": "preservation",
    "V": "validity",
}


@lru_cache(maxsize=2)
def _signs(seed: int, block: int, cells: int) -> np.ndarray:
    """`[cell, pattern]` of fair signs. From raw bits, the one stream that NumPy promises never to change."""
    count = cells * (FLIPS + SHUFFLES)
    words = np.random.PCG64([seed, block]).random_raw(-(-count // 64)).astype("<u8")
    return np.unpackbits(words.view(np.uint8), count=count).reshape(cells, -1) * 2.0 - 1


def _blocks(cells: Cells, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Flat cell indices with their signs, dealt by name so that the order of a table's rows does not matter."""
    items, seeds = np.argsort(cells.items, kind="stable"), np.argsort(cells.seeds, kind="stable")
    order = (items[:, None] * len(seeds) + seeds).ravel()
    for block, start in enumerate(range(0, len(order), _CELLS_A_BLOCK)):
        part = order[start : start + _CELLS_A_BLOCK]
        yield part, _signs(seed, block, len(part))


def replicates(cells: Cells) -> tuple[list[str], np.ndarray]:
    """What P4 must hold in: each seed, or with one seed each declared stratum. The names, and each cell's index."""
    if len(cells.seeds) == 1 and cells.strata is not None and any(cells.strata):
        names, index = np.unique([stratum or "" for stratum in cells.strata], return_inverse=True)
        return [f"stratum {name or '(none)'}" for name in names], index
    return [f"seed {seed}" for seed in cells.seeds], np.tile(np.arange(len(cells.seeds)), len(cells.items))


def _shuffle_test(cells: Cells, controls: np.ndarray, rule: Rule) -> tuple[float, int]:
    """The sign-flip p, and how many data sets with steered and unsteered swapped at random would pass."""
    effect, (names, replicate) = np.ravel(cells.values).astype(np.float64), replicates(cells)
    flipped = np.zeros(FLIPS + SHUFFLES)
    for part, signs in _blocks(cells, rule.seed):
        flipped += effect[part] @ signs / effect.size
    null, shuffled = np.sort(flipped[:FLIPS]), flipped[FLIPS:]

    def p_of(means: np.ndarray) -> np.ndarray:
        # The observed signs are one of the possible draws; leaving them out would make p too small.
        return (1 + FLIPS - np.searchsorted(null, means - 1e-12 * np.abs(effect).mean())) / (1 + FLIPS)

    p = float(p_of(effect.mean()))
    significant = FLIPS + np.flatnonzero(p_of(shuffled) < MAX_P)
    large = [pattern for pattern in significant if reaches(flipped[pattern], rule.min_effect)]
    if not large:
        return p, 0
    by_control, by_replicate = np.zeros((len(controls), len(large))), np.zeros((len(names), len(large)))
    for part, signs in _blocks(cells, rule.seed):
        by_control += controls[:, part] @ signs[:, large] / effect.size
        np.add.at(by_replicate, replicate[part], effect[part, None] * signs[:, large])
    worst = (by_replicate / np.bincount(replicate)[:, None]).min(axis=0)
    passing = (
        bool(exceeds(mean, best)) and _robust(low, rule)
        for mean, best, low in zip(flipped[large], by_control.max(axis=0), worst, strict=True)
    )
    return p, sum(passing)


def _robust(worst: float, rule: Rule) -> bool:
    return reaches(worst, rule.seed_minimum) and bool(worst > 0)


def _finding(id: str, holds: bool, value: float | None, threshold: float | None, needs: str, note: str) -> Finding:
    return Finding(id, NAMES[id], Result.MET if holds else Result.REFUTED, value, threshold, needs=needs, note=note)


def _mean(cells: Cells) -> float:
    return float(np.mean(cells.values, dtype=np.float64))


def _criteria(arm: MeasuredArm, controls: np.ndarray, rule: Rule) -> list[Finding]:
    mean, best = _mean(arm.effect), float(controls.mean(axis=1).max())
    p, passing = _shuffle_test(arm.effect, controls, rule)
    names, replicate = replicates(arm.effect)
    by_replicate = np.bincount(replicate, np.ravel(arm.effect.values)) / np.bincount(replicate)
    worst, worst_name = float(by_replicate.min()), names[by_replicate.argmin()]
    # A fake whose collateral was not measured is not let off by it.
    collateral = _mean(arm.collateral) if arm.collateral else 0.0
    minimum, limit = rule.min_effect, rule.max_collateral
    return [
        _finding(
            "P1",
            reaches(mean, minimum),
            mean,
            minimum,
            f"effect >= {minimum:g}",
            f"The effect is {mean:.3g}, against a minimum of {minimum:g}.",
        ),
        _finding(
            "P2",
            bool(exceeds(mean, best)),
            mean,
            best,
            "effect > every control's",
            f"The best of {len(controls)} controls has an effect of {best:.3g}.",
        ),
        _finding(
            "P3",
            p < MAX_P and passing <= MAX_PASSING_SHUFFLES,
            p,
            MAX_P,
            f"p < {MAX_P}, and at most {MAX_PASSING_SHUFFLES} of {SHUFFLES} shuffled data sets pass",
            f"The sign-flip p is {p:.2g}, and {passing} of {SHUFFLES} shuffled data sets pass.",
        ),
        _finding(
            "P4",
            _robust(worst, rule),
            worst,
            rule.seed_minimum,
            f"effect in each seed >= {rule.seed_minimum:g}, and > 0",
            f"The least effect is {worst:.3g}, in {worst_name}.",
        ),
        _finding(
            "P5",
            reaches(limit, collateral),
            collateral,
            limit,
            f"collateral <= {limit:g}",
            f"Collateral is {collateral:.3g}, against a limit of {limit:g}.",
        ),
    ]


def _refuted(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.result is Result.REFUTED]


def judge(effects: Effects, rule: Rule) -> Verdict:
    feature, planted = effects.feature, effects.one("planted")
    if planted is None or feature.collateral is None or not effects.controls:
        lacking = "a planted arm" if planted is None else "the feature's collateral" if effects.controls else "controls"
        raise InputError(
            f"the classic rule needs {lacking}", "Add the missing rows, or use the strict rule, which leaves them open."
        )
    if len(effects.controls) < (effects.planned_controls or 0):
        raise InputError(
            f"the run stopped after {len(effects.controls)} of {effects.planned_controls} controls",
            "The classic rule needs them all. Judge these measurements by the strict rule.",
        )
    controls = np.array([np.ravel(arm.effect.values) for arm in effects.controls], dtype=np.float64)
    findings = _criteria(feature, controls, rule)
    caught = [finding.id for finding in _refuted(_criteria(planted, controls, rule))]
    note = f"The planted fake fails {', '.join(caught)}." if caught else "A random direction meets all five criteria."
    findings.append(_finding("V", bool(caught), len(caught), 1, "the planted fake fails at least one criterion", note))
    refuted = _refuted(findings)
    if not caught:
        outcome, reason = Outcome.INVALID, f"The harness failed its own check, so the claim is untested. {note}"
    elif refuted:
        outcome, reason = Outcome.FAIL, " ".join(finding.note for finding in refuted)
    else:
        outcome = Outcome.PASS
        reason = f"The edit raises the score by {findings[0].value:.3g} and meets all five criteria; the fake does not."
    caveat = "The classic rule cannot tell an effect from damage, and does not allow for chance in its size."
    details = {"units": len(feature.effect.items), "arm_effects": {arm.name: _mean(arm.effect) for arm in effects.arms}}
    notes = [caveat] if outcome is Outcome.PASS else []
    return Verdict(outcome, reason, [finding.id for finding in refuted], findings, notes, details)
