"""Planted pairs of profiles: four fair task labels, a nuisance, and a link from A to B or none."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from defeater.rules.structure import Observed, Profile, Relation, Structure

_CELLS = np.array([f"{cell:04b}" for cell in range(16)])


@dataclass(frozen=True)
class Pair:
    """logit A = f, and logit B = f + link (2A - 1), where f is what both follow."""

    link: float = 0.0
    follow: Literal["nothing", "a label", "two labels", "the nuisance"] = "a label"
    sign: Literal[1, -1] = 1  # as declared
    nuisance_declared: bool = True
    transition: bool = False  # B also follows its previous state, which follows f
    cosine: float = 0.1
    items: int = 900

    def _split(self, rng: np.random.Generator) -> tuple[Observed, np.ndarray, np.ndarray]:
        cells, z = rng.integers(16, size=self.items), rng.standard_normal(self.items)
        c1, c2, c3 = (2.0 * (cells >> bit & 1) - 1 for bit in range(3))
        f = {"nothing": 0 * z, "a label": c1, "two labels": 1.5 * c2 * c3, "the nuisance": 1.5 * z}[self.follow]
        first, previous = rng.random((2, self.items)) < expit(f)
        chance, rest = rng.random(self.items), 2.0 * previous - 1 if self.transition else f
        on, off = chance < expit(rest + self.link), chance < expit(rest - self.link)
        nuisances = np.column_stack([z * self.nuisance_declared, previous * self.transition])
        return Observed(first, np.where(first, on, off), _CELLS[cells].tolist(), nuisances), on * 1.0 - off, c1

    def draw(self, rng: np.random.Generator) -> Structure:
        (discovery, *_), (test, switched, label) = self._split(rng), self._split(rng)
        profile = Profile("A", label + rng.normal(0, 0.5, self.items), label)
        return Structure([profile], [Relation("B goes with A", self.sign, discovery, test, self.cosine, switched)])
