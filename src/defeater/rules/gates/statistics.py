"""Correlations and shares with their bounds. Each statistic is computed for all its jackknife samples at once."""

from functools import cached_property

import numpy as np

from defeater.rules.bounds import Bound, deal_blocks, jackknife_bound, mean_bound, share_bound, unit_index
from defeater.rules.gates.evidence import Arrays, Groups

MIN_CELL = 20  # independent units in any subset that is judged alone: one for each block of the jackknife


def subset(groups: Groups, mask: np.ndarray) -> Groups:
    return None if groups is None else [group for group, kept in zip(groups, mask, strict=True) if kept]


def count_units(groups: Groups, mask: np.ndarray) -> int:
    return int(unit_index(subset(groups, mask), int(mask.sum())).max(initial=-1)) + 1


class Sample:
    """Some of the items. A statistic comes back as `[1 + block]`: on them all, then without each block."""

    def __init__(self, mask: np.ndarray, groups: Groups, seed: int) -> None:
        self._mask = mask
        self._blocks = deal_blocks(int(mask.sum()), subset(groups, mask), seed)

    @classmethod
    def whole(cls, items: int, groups: Groups, seed: int) -> "Sample":
        return cls(np.ones(items, dtype=bool), groups, seed)

    @cached_property
    def _kept(self) -> np.ndarray:
        return (self._blocks != np.arange(-1, self._blocks.max(initial=-1) + 1)[:, None]).astype(np.float64)

    def weights(self, among: np.ndarray | None = None) -> np.ndarray:
        """`[1 + block, item]`: equal for the kept items that are `among`, and summing to 1."""
        kept = self._kept if among is None else self._kept * among[self._mask]
        return kept / np.maximum(kept.sum(axis=1, keepdims=True), 1)

    @cached_property
    def _even(self) -> np.ndarray:
        return self.weights()

    def mean(self, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return self.weights(among) @ values[self._mask]

    def correlation(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Pearson's, and 0 where either is constant."""
        x, y = standardised(x[self._mask]), standardised(y[self._mask])
        mx, my, xx, yy, xy = np.array([x, y, x * x, y * y, x * y]) @ (self._even if weights is None else weights).T
        vx, vy = xx - mx * mx, yy - my * my
        varies = np.minimum(vx, vy) > 1e-12
        return np.where(varies, xy - mx * my, 0.0) / np.sqrt(np.where(varies, vx * vy, 1.0))


def bounded(values: np.ndarray) -> Bound:
    """The bounds on a statistic from a `Sample`. Too few units bound nothing, however well they agree."""
    return jackknife_bound(float(values[0]), values[1:] if len(values) > MIN_CELL else values[:0])


def standardised(values: np.ndarray) -> np.ndarray:
    if not len(values) or values.min() == values.max():
        return np.zeros(len(values))
    centred = values - values.sum(dtype=np.float64) / len(values)
    return centred / np.sqrt(centred @ centred / len(values))


def consensus(indicators: Arrays) -> np.ndarray:
    """`[item]`: the mean standardised indicator."""
    return np.mean([standardised(values) for values in indicators.values()], axis=0)


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[index]


def share(flags: np.ndarray, among: np.ndarray, groups: Groups) -> Bound:
    """The exact bounds on the share of `among` that is flagged, widened where a group's items err together."""
    bound = share_bound(int(flags[among].sum()), int(among.sum()))
    if groups is None or not among.any():
        return bound
    grouped = mean_bound(flags[among], subset(groups, among))
    return Bound(bound.mean, max(0.0, min(bound.lower, grouped.lower)), min(1.0, max(bound.upper, grouped.upper)))
