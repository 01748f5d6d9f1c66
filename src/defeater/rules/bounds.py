"""One-sided confidence bounds: for a mean, for a share, and for any other statistic."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import betaincinv, stdtrit

from defeater.rules.effects import Cells
from defeater.rules.verdict import Result

ALPHA = 0.01
# With fewer units, an effect that backfires on one item in twenty goes unseen in more than 5% of studies.
MIN_UNITS = 60
JACKKNIFE_BLOCKS = 20
_ROUNDING = 1e-13  # relative; what summing in another order can change

Groups = Sequence[Hashable | None] | None  # by item; None stands alone


@dataclass(frozen=True)
class Bound:
    """An estimate, with a lower and an upper bound that each hold at level alpha. A NaN settles nothing."""

    mean: float
    lower: float
    upper: float

    def at_least(self, threshold: float) -> Result:
        return _result(reaches(self.lower, threshold), self.upper < threshold)

    def above(self, threshold: float) -> Result:
        return _result(self.lower > threshold, self.upper <= threshold)

    def at_most(self, threshold: float) -> Result:
        return _result(reaches(threshold, self.upper), self.lower > threshold)


def _result(met: bool, refuted: bool) -> Result:
    return Result.MET if met else Result.REFUTED if refuted else Result.OPEN


def reaches(value: float, threshold: float) -> bool:
    """`value >= threshold`, where a mean that misses by rounding alone is equal. An overflow reaches nothing."""
    return math.isfinite(gap := value - threshold) and bool(gap >= -_ROUNDING * abs(threshold))


def exceeds(value: float, others: float | np.ndarray) -> np.ndarray:
    """`value > others` by more than rounding, so that a tie stays a tie. An overflow exceeds nothing."""
    return np.greater(value - _ROUNDING * abs(value), others)


@lru_cache(maxsize=4096)
def t_quantile(degrees: int, alpha: float = ALPHA) -> float:
    return float(stdtrit(degrees, 1 - alpha))


def unit_index(groups: Groups, items: int) -> np.ndarray:
    """`[item]`: the unit that each item belongs to, numbered in order of appearance."""
    if groups is None:
        return np.arange(items)
    units: dict[Hashable, int] = {}
    keys = ((item, None) if group is None else (None, group) for item, group in enumerate(groups))
    return np.array([units.setdefault(key, len(units)) for key in keys], dtype=np.int64)


def by_unit(values: np.ndarray, groups: Groups) -> np.ndarray:
    """`[item, ...]` to `[unit, ...]` in float64, averaging the items of each group."""
    values = np.asarray(values, dtype=np.float64)
    if groups is None or not len(values):
        return values
    index = unit_index(groups, len(values))
    sizes = np.bincount(index)
    sums = np.add.reduceat(values[np.argsort(index, kind="stable")], np.cumsum(sizes) - sizes)
    return sums / sizes.reshape(-1, *[1] * (values.ndim - 1))


def unit_table(data: Cells | np.ndarray, groups: Groups = None) -> np.ndarray:
    """`[unit, seed]`, from cells or from an array `[item]` or `[item, seed]`."""
    table = by_unit(data.values, data.groups) if isinstance(data, Cells) else by_unit(data, groups)
    return table[:, None] if table.ndim == 1 else table


def half_width(by_units: float, units: int, by_seeds: float, seeds: int, alpha: float = ALPHA) -> float:
    """The distance from a mean to its bounds, given the variance of that mean due to units and to seeds."""
    seed_term = t_quantile(seeds - 1, alpha) ** 2 * by_seeds if seeds > 1 else 0.0
    return math.sqrt(t_quantile(units - 1, alpha) ** 2 * by_units + seed_term)


@np.errstate(over="ignore", invalid="ignore")
def mean_bound(data: Cells | np.ndarray, groups: Groups = None, alpha: float = ALPHA) -> Bound:
    """Bounds on a mean over units and seeds, both of which are samples. One unit bounds nothing."""
    table = unit_table(data, groups)
    units, seeds = table.shape
    mean = float(table.mean()) if table.size else math.nan
    if units < 2:
        return Bound(mean, -math.inf, math.inf)
    by_units = table.mean(axis=1).var(ddof=1) / units
    by_seeds = table.mean(axis=0).var(ddof=1) / seeds if seeds > 1 else 0.0
    half = half_width(by_units, units, by_seeds, seeds, alpha)
    return Bound(mean, mean - half, mean + half)


def share_bound(successes: int, trials: int, alpha: float = ALPHA) -> Bound:
    """The exact (Clopper-Pearson) bounds on a share."""
    failures = trials - successes
    lower = float(betaincinv(successes, failures + 1, alpha)) if successes else 0.0
    upper = float(betaincinv(successes + 1, failures, 1 - alpha)) if failures else 1.0
    return Bound(successes / trials if trials else math.nan, lower, upper)


def deal_blocks(items: int, groups: Groups, seed: int) -> np.ndarray:
    """`[item]`: its jackknife block. A group stays whole, and with few units each is a block."""
    index = unit_index(groups, items)
    return (np.random.default_rng(seed).permutation(index.max(initial=-1) + 1) % JACKKNIFE_BLOCKS)[index]


def jackknife_bound(estimate: float, without_each_block: np.ndarray, alpha: float = ALPHA) -> Bound:
    degrees = len(without_each_block) - 1
    if degrees < 1:
        return Bound(estimate, -math.inf, math.inf)
    half = t_quantile(degrees, alpha) * math.sqrt(degrees * np.var(without_each_block))
    return Bound(estimate, estimate - half, estimate + half)


def jackknife(statistic: Callable[[np.ndarray], float], blocks: np.ndarray, alpha: float = ALPHA) -> Bound:
    """Bounds on `statistic(kept)`, where `kept` is a mask over the items."""
    without = np.array([statistic(blocks != block) for block in np.unique(blocks)])
    return jackknife_bound(float(statistic(np.ones(len(blocks), dtype=bool))), without, alpha)
