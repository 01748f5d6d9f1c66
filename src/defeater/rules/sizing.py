"""How many units and seeds a bound needs to clear its threshold."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtri, ndtr

from defeater.rules.bounds import ALPHA, MIN_UNITS, half_width

POWER = 0.9
MAX_UNITS = 100_000
_SEED_COUNTS = 3, 5, 8, 12, 20, 30, 50, 100


@dataclass(frozen=True)
class Design:
    units: int
    seeds: int


@dataclass(frozen=True)
class Spread:
    """The variances behind a mean: between units, between seeds, and of what is left in a cell."""

    units: float  # of a unit's mean over the seeds that were measured
    seeds: float
    residual: float
    measured_seeds: int
    alpha: float = ALPHA  # the level of the bound

    @classmethod
    def of(cls, table: np.ndarray, cautious: bool = False) -> "Spread":
        """From `[unit, seed]`. A small pilot often understates the variance, so `cautious` takes its 80% bound."""
        units, seeds = table.shape
        by_unit, by_seed = table.mean(axis=1), table.mean(axis=0)
        between = float(by_unit.var(ddof=1)) * ((units - 1) / float(chdtri(units - 1, 0.8)) if cautious else 1)
        if seeds == 1:
            return cls(between, 0.0, 0.0, 1)
        left = table - by_unit[:, None] - by_seed + table.mean()
        residual = float((left**2).sum()) / ((units - 1) * (seeds - 1))
        return cls(between, max(0.0, float(by_seed.var(ddof=1)) - residual / units), residual, seeds)

    def power(self, margin: float, design: Design) -> float:
        """The chance that the bound clears a threshold which the true mean clears by `margin`."""
        by_units = self.units / design.units
        by_seeds = (self.seeds + self.residual / design.units) / design.seeds
        slack = margin - half_width(by_units, design.units, by_seeds, design.seeds, self.alpha)
        error = math.sqrt(by_units + by_seeds)
        return float(ndtr(slack / error)) if error > 0 else float(slack > 0)

    def units_needed(self, margin: float, seeds: int) -> int | None:
        sizes = range(MIN_UNITS, MAX_UNITS + 1)
        at = bisect_left(sizes, True, key=lambda units: self.power(margin, Design(units, seeds)) >= POWER)
        return sizes[at] if at < len(sizes) else None

    def design(self, margin: float) -> Design | None:
        """The fewest units that give 90% power, with more seeds only if no number of units would do."""
        more = [seeds for seeds in _SEED_COUNTS if seeds > self.measured_seeds > 1]
        for seeds in (self.measured_seeds, *more):
            if self.power(margin, Design(MAX_UNITS, seeds)) >= POWER and (units := self.units_needed(margin, seeds)):
                return Design(units, seeds)
        return None


def what_would_settle(table: np.ndarray, margin: float, alpha: float = ALPHA) -> str:
    """For a bound on `[unit, seed]` that is still open, whose mean lies `margin` on the good side of its threshold."""
    if len(table) < 2:
        return f"At least {MIN_UNITS} units are needed."
    design = replace(Spread.of(table), alpha=alpha).design(abs(margin))
    if design is None:
        return "The estimate is so near the threshold that no practical number of items would settle it."
    seeds = f" and {design.seeds} seeds" if design.seeds > table.shape[1] else ""
    ending = "meet" if margin > 0 else "refute"
    return f"If the estimate holds, a new study with {design.units} units{seeds} would probably {ending} it."


def forecast(id: str, table: np.ndarray, margin: float, planned: Design) -> dict[str, Any]:
    """From a pilot's `[unit, seed]`: a criterion's power in the planned design, and the least design that gives 90%."""
    spread = Spread.of(table, cautious=True)
    needed = spread.design(margin)
    return {
        "id": id,
        "margin": margin,
        "power": spread.power(margin, planned) if planned.units >= MIN_UNITS else 0.0,
        "units": planned.units,
        "units_needed": needed and needed.units,
        "seeds_needed": needed and needed.seeds,
    }
