"""Statistics of a site's unsteered activations, streamed an item at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import Backend
from defeater.sae.dictionary import Dictionary
from defeater.sae.outliers import norms, ordinary
from defeater.sae.quality import Unexplained
from defeater.study.item import Item
from defeater.study.positions import Positions

_SAMPLE_ITEMS, _SAMPLE_POSITIONS = 32, 16


@dataclass(frozen=True)
class Survey:
    """Outliers count toward the median and nothing else."""

    backend: Backend
    items: Sequence[Item]
    seeds: Sequence[int]
    positions: Positions = "all"

    def median_norms(self, sites: Sequence[str]) -> list[float]:
        traces = self.backend.trace(self.items, sites, self.positions, self.seeds)
        sizes = np.concatenate([torch.stack([norms(x) for x in trace.activations]).cpu() for trace in traces], axis=1)
        return np.median(sizes, axis=1).tolist() if sizes.size else [math.nan] * len(sites)

    def unexplained(self, sae: Dictionary, sites: Sequence[str], medians: Sequence[float]) -> list[float]:
        totals = [Unexplained() for _ in sites]
        for activations in self._ordinary(sites, medians):
            for total, (x, kept) in zip(totals, activations, strict=True):
                total.add(x[kept], sae.reconstruct(x)[kept])
        return [total.value for total in totals]

    def density(self, sae: Dictionary, site: str, median: float) -> np.ndarray:
        """`[width]`: the share of positions at which each latent is active. NaN if an activation is not finite."""
        active, positions = torch.zeros(sae.width, dtype=torch.float64), 0
        for [(x, kept)] in self._ordinary([site], [median]):
            latents = sae.encode(x)[kept]
            active += (torch.where(latents.isnan(), latents, latents > 0)).sum(0).cpu()
            positions += len(latents)
        return (active / max(positions, 1)).numpy()

    def sample(self, site: str, median: float) -> np.ndarray:
        """`[row, d]`: a few hundred activations, spread evenly over the items."""
        few = replace(self, items=self.items[:: math.ceil(len(self.items) / _SAMPLE_ITEMS)], seeds=self.seeds[:1])
        rows = [
            x[kept][:: 1 + int(kept.sum()) // _SAMPLE_POSITIONS].cpu()
            for [(x, kept)] in few._ordinary([site], [median])
        ]
        return torch.cat(rows).numpy()

    def _ordinary(self, sites: Sequence[str], medians: Sequence[float]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Each item's activations whole, since some SAEs select across its positions, with a mask of those to count."""
        limits = medians if self.backend.has_outliers else [math.inf] * len(sites)
        for trace in self.backend.trace(self.items, sites, self.positions, self.seeds):
            if len(trace.labels):
                yield [(x, ordinary(x, limit)) for x, limit in zip(trace.activations, limits, strict=True)]


def rounding_error(sample: np.ndarray, vector: np.ndarray, dtype: str) -> float:
    """The share of `vector` that goes astray when it is added to activations of that precision."""
    before, wanted = torch.tensor(sample), torch.tensor(vector)
    landed = (before + wanted).to(getattr(torch, dtype)).float() - before
    return float(norms(landed - wanted).median() / norms(wanted))


def output_scale(sae: Dictionary, sample: np.ndarray) -> float:
    """The typical size in the model's units of one unit of the decoder's output."""
    return float(torch.as_tensor(sae.output_scale(torch.tensor(sample))).median())
