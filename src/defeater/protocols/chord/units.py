"""Finding a unit in an SAE by the frozen rule, and what follows from one: its score and its edits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from defeater.backends.interface import Clamp, Latents
from defeater.errors import InputError
from defeater.protocols.common.arms import Unit, unit_length
from defeater.protocols.search.selection import Selected, choose
from defeater.rules.gates.invariance import orthonormal
from defeater.rules.matching import UNMATCHED, by_activations, splits
from defeater.study.chord.schema import Token
from defeater.study.item import Item
from defeater.study.section import Section
from defeater.study.selection import Selection

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary
    from defeater.sae.observed import Observed

_LEAST_CHILD = 0.1  # of its parent's items; a rarer latent could not be shown to nest


class Found(Section):
    """Some latents of one SAE, and the subspace of their output that is the unit."""

    member: int
    latents: tuple[int, ...]
    weights: tuple[float, ...]  # of their unit directions, whose sum then points the way that the variable rises
    rest: tuple[float, ...]  # the latents' means on the discovery items, to which an ablation sets them
    basis: tuple[tuple[float, ...], ...]  # `[rank, d]`, orthonormal, and led by that direction

    @property
    def direction(self) -> np.ndarray:
        return np.array(self.basis[0], np.float32)


def encode(sae: "Dictionary", activations: np.ndarray) -> np.ndarray:
    """`[item, d]` to `[item, width]`. Each item is encoded alone, as it is inside an edit."""
    return sae.encode(sae.directions.new_tensor(activations)[:, None])[:, 0].numpy()


def squared_error(sae: "Dictionary", activations: np.ndarray) -> np.float64:
    x = sae.directions.new_tensor(activations)[:, None]
    return np.float64((sae.reconstruct(x) - x).square().sum())


@dataclass(frozen=True)
class Handle:
    """A found unit together with its SAE."""

    found: Found
    sae: "Dictionary"
    site: str
    norm: float  # of the median discovery activation, in which doses are counted

    @property
    def rows(self) -> np.ndarray:
        return self.sae.directions[list(self.found.latents)].numpy()

    @property
    def steerable(self) -> Unit:
        return Unit(self.site, self.norm, self.rows, np.array(self.found.weights))

    def latents(self, activations: np.ndarray) -> np.ndarray:
        return encode(self.sae, activations)[:, list(self.found.latents)]

    def score(self, activations: np.ndarray) -> np.ndarray:
        """How far the latents together write along the unit's direction."""
        return self.latents(activations).astype(np.float64) @ (self.rows @ self.found.direction)

    def clamp(self, position: Token, values: np.ndarray) -> Clamp:
        """Set the latents to `values`, as far as they write into the unit. The error term and all else stay."""
        basis = np.array(self.found.basis, np.float32)
        return Clamp(self.site, position, Latents(self.sae, self.found.latents), values, self.rows @ basis.T @ basis)

    def error_gain(self, activations: np.ndarray, dose: float) -> float:
        """The factor by which steering raises the SAE's squared error."""
        pushed = activations + np.float32(dose * self.norm) * self.found.direction
        # An SAE that rebuilds its input exactly has only rounding for an error, and that is no yardstick.
        floor = 1e-6 * np.square(activations, dtype=np.float64).sum()
        return float((squared_error(self.sae, pushed) + floor) / (squared_error(self.sae, activations) + floor))


@dataclass(frozen=True)
class Searcher:
    """One SAE, and the discovery evidence that every search in it gets."""

    member: int
    sae: "Dictionary"
    observed: "Observed"  # one position of each item
    items: Sequence[Item]
    by: Literal["correlation", "difference"]

    @property
    def activations(self) -> np.ndarray:
        return self.observed.activations.cpu().numpy()

    def select(self, values: np.ndarray, count: int) -> Selected | None:
        """None if fewer than `count` latents vary with the values."""
        rule = Selection(variable="level", count=count, by=self.by)
        try:
            return choose(self.sae, self.observed, self.items, rule, values.astype(float))
        except InputError:
            return None

    def find(self, values: np.ndarray, count: int, rank: int) -> Found | None:
        selected = self.select(values, count)
        return self.fit(selected.latents, selected.weights, rank) if selected else None

    def match(self, latent: np.ndarray, sign: float) -> Found | None:
        """The latent that fires most like one of another SAE, given as `[item, 1]`."""
        [best] = by_activations(latent, encode(self.sae, self.activations)).ids.tolist()
        return None if best == UNMATCHED else self.fit([best], [sign], 1)

    def children(self, parent: np.ndarray, sign: float, nesting: float) -> Found | None:
        """The latents that fire only where the parent, given as `[item, 1]`, does."""
        z, least = encode(self.sae, self.activations), math.ceil(_LEAST_CHILD * np.count_nonzero(parent))
        # Halfway from the bar to certainty, since the bar must then be cleared by a lower bound on other items.
        [split] = splits(parent, z, (1 + nesting) / 2, least)
        sizes = z[:, split.children].mean(0) * self.sae.directions[split.children].norm(dim=1).numpy()
        return self.fit(split.children.tolist(), (sign * sizes).tolist(), 1)

    def fit(self, latents: Sequence[int], weights: Sequence[float], rank: int) -> Found | None:
        """Further rows of the basis are the directions in which the latents' output varies most."""
        z, rows = encode(self.sae, self.activations)[:, list(latents)], self.sae.directions[list(latents)].numpy()
        if not (push := np.array(weights) @ unit_length(rows)).any():
            return None
        direction, written = unit_length(push), (z - z.mean(0)).astype(np.float64) @ rows
        # The direction goes in at a size that no other can match, so that it leads and rounding adds no rank.
        further = orthonormal(np.vstack([2 * np.linalg.norm(written) * direction, _without(written, direction)]))
        basis = [direction.tolist(), *further[1:rank].tolist()]
        return Found(member=self.member, latents=latents, weights=weights, rest=z.mean(0).tolist(), basis=basis)


def _without(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return rows - np.outer(rows @ direction, direction)


def probe(activations: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The direction of a ridge regression. Its penalty is the mean eigenvalue, so nothing is left to tune."""
    left, sizes, right = np.linalg.svd(activations - activations.mean(0, dtype=np.float64), full_matrices=False)
    return unit_length(((level - level.mean()) @ left * sizes / (sizes**2 + np.mean(sizes**2))) @ right)


def mean_difference(activations: np.ndarray, level: np.ndarray) -> np.ndarray:
    return unit_length(activations[level].mean(0) - activations[~level].mean(0))
