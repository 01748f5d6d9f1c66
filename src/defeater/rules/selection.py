"""Ranking latents by how they go with a variable."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from defeater.errors import InputError


@dataclass(frozen=True)
class Association:
    """By latent. For a 0/1 variable the slope is the difference between the two classes' mean activations."""

    slope: np.ndarray
    correlation: np.ndarray

    def scores(self, by: Literal["correlation", "difference"], lengths: np.ndarray | float = 1.0) -> np.ndarray:
        """A difference is weighed by the `lengths` of the decoder rows, so that rescaling a latent changes nothing."""
        return self.correlation if by == "correlation" else self.slope * lengths


class Moments:
    """Sums over rows of latents `[row, width]` and a variable `[row]`, the same however the rows are cut into calls."""

    def __init__(self) -> None:
        self._rows = 0
        self._origin: tuple[np.ndarray, float] | None = None
        self._sums: list[np.ndarray] = []

    def add(self, latents: np.ndarray, values: np.ndarray) -> None:
        if not len(values):
            return
        # About the first row, so that what never varies has a variance of exactly zero.
        self._origin = self._origin or (latents[0].astype(np.float64), float(values[0]))
        z, y = latents - self._origin[0], np.asarray(values, dtype=np.float64) - self._origin[1]
        sums = [z.sum(0), np.einsum("rw,rw->w", z, z), y @ z, y.sum(), y @ y]
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums
        self._rows += len(y)

    def association(self) -> Association:
        z, zz, zy, y, yy = self._sums or [np.zeros(1)] * 5
        if not all(np.isfinite(total).all() for total in self._sums):
            raise InputError("the activations are not finite", "Run the model in float32 or bfloat16.")
        if not (spread := yy - y * y / max(1, self._rows)) > 0:
            raise InputError("the variable does not vary over the positions read", "Give items on both sides of it.")
        covariance, scale = zy - z * y / self._rows, np.sqrt(np.maximum(zz - z * z / self._rows, 0) * spread)
        return Association(covariance / spread, np.divide(covariance, scale, np.zeros_like(scale), where=scale > 0))


def rank(scores: np.ndarray, either_sign: bool) -> np.ndarray:
    """The latents with a positive score (or any but zero), best first. A tie goes to the lower id."""
    merit = np.abs(scores) if either_sign else scores
    return np.argsort(-merit, kind="stable")[: np.count_nonzero(merit > 0)]
