"""Activations of some items at one site, read once and then encoded by any number of SAEs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from defeater.errors import InputError
from defeater.sae import outliers
from defeater.sae.dictionary import Dictionary


@dataclass(frozen=True, eq=False)
class Observed:
    """A *run* is one item under one seed. Positions are numbered through all the runs."""

    activations: Tensor  # [position, d]
    labels: Sequence[str]  # by position
    ordinary: np.ndarray  # by position: False for an outlier, or for any other that is not to count
    bounds: np.ndarray  # [run + 1]: where each run starts
    items: np.ndarray  # by run: its item's index

    @classmethod
    def of(cls, runs: Sequence[tuple[int, Tensor, Sequence[str]]], has_outliers: bool) -> "Observed":
        """From each run's item, activations and labels."""
        activations = torch.cat([rows for _, rows, _ in runs])
        if not len(activations):
            raise InputError("the items have none of the chosen positions", "Give longer prompts.")
        if not outliers.norms(activations).isfinite().all():
            raise InputError("the model's activations are not finite", "Run the model in float32 or bfloat16.")
        median = outliers.median_norm(activations) if has_outliers else np.inf
        return cls(
            activations,
            [label for *_, labels in runs for label in labels],
            outliers.ordinary(activations, median).cpu().numpy(),
            np.cumsum([0, *(len(rows) for _, rows, _ in runs)]),
            np.array([item for item, *_ in runs]),
        )

    def run_of(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds, positions, side="right") - 1

    def latents(self, sae: Dictionary, ids: Sequence[int] | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ordinary positions and their latents `[position, width or id]`, a few whole runs at a time."""
        room = 1 if sae.couples_positions else sae.rows_at_once
        start = 0
        for stop in self.bounds[1:]:
            if stop > start and (stop - start >= room or stop == self.bounds[-1]):
                z, kept = sae.encode(self.activations[start:stop]), self.ordinary[start:stop]
                yield np.arange(start, stop)[kept], (z if ids is None else z[:, list(ids)]).cpu().numpy()[kept]
                start = stop

    def means(self, sae: Dictionary) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs, and their latents `[run, width]` averaged over ordinary positions."""
        for positions, z in self.latents(sae):
            runs, starts, counts = np.unique(self.run_of(positions), return_index=True, return_counts=True)
            if len(runs):
                yield runs, np.add.reduceat(z, starts) / counts[:, None]
