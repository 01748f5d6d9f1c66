"""Where values fall on a chart. Places are percentages, so a chart takes any width while its text keeps its size."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

Entry = TypeVar("Entry")

_MOST_MARKS = 300
_MARGIN = 0.06
_LARGEST = 1e300  # past this, the distance between two values can overflow
_COMPARISON = re.compile("<|>|within|at least")


class Scale:
    """Over zero and the values, with a margin, and with ticks at round numbers. A value not known is None."""

    def __init__(self, values: Iterable[float | None], steps: int = 7) -> None:
        known = [0.0, *(value for value in values if value is not None and abs(value) < _LARGEST)]
        low, high = min(known), max(known)
        if high - low < 1 / _LARGEST:
            low, high = 0.0, 1.0
        unit = 10 ** math.floor(math.log10((high - low) / steps))
        step = next(unit * size for size in (1, 2, 5, 10, 20) if unit * size * steps >= high - low)
        margin = (high - low) * _MARGIN
        self.low, self.high = low - margin * (low < 0), high + margin
        self.ticks = [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def share(self, value: float) -> float:
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def x(self, value: float) -> str:
        return f"{self.share(value):.2%}"

    def y(self, value: float) -> str:
        return f"{1 - self.share(value):.2%}"

    def anchor(self, value: float) -> str:
        """How a label at that value stays inside the chart."""
        return "start" if self.share(value) < 0.1 else "end" if self.share(value) > 0.8 else "middle"

    def allowed(self, needs: str, threshold: float) -> tuple[float, float] | None:
        """The stretch that satisfies a finding, read from the first comparison in what it needs."""
        if not (comparison := _COMPARISON.search(needs)):
            return None
        sides = {"<": (self.low, threshold), "within": (-threshold, threshold)}
        return sides.get(comparison[0], (threshold, self.high))


def extent(estimates: Iterable[Mapping[str, float | None]]) -> list[float | None]:
    return [estimate.get(key) for estimate in estimates for key in ("mean", "lower", "upper")]


def thinned(ranked: Sequence[Entry]) -> list[Entry]:
    """As many as a chart can show, at evenly spaced ranks. The first and the last are always among them."""
    if len(ranked) <= _MOST_MARKS:
        return list(ranked)
    return [ranked[n * (len(ranked) - 1) // (_MOST_MARKS - 1)] for n in range(_MOST_MARKS)]
