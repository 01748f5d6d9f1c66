"""Tokens as the model sees them, `[arm, token]` with no padding, and as attention does: one row for each sequence."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from defeater.backends.language.forest import Forest
from defeater.backends.runtime.devices import sent

ENDLESS = np.iinfo(int).max


@dataclass(frozen=True, eq=False)
class Tags:
    """`[item, token]`. A key is seen by the queries whose node lies in `[node, end)`, so an end of 0 hides it."""

    nodes: np.ndarray
    ends: np.ndarray
    positions: np.ndarray

    def __getitem__(self, tokens: slice) -> "Tags":
        return Tags(self.nodes[:, tokens], self.ends[:, tokens], self.positions[:, tokens])


@dataclass(frozen=True)
class Rows:
    """One row for each item, arm and copy, in that order. Rows of one length need no more than a transposition."""

    tags: Tags
    count: int
    take: Tensor | None = None  # for each place in the rows, its token
    back: Tensor | None = None  # for each token, its place in the rows

    def gather(self, states: Tensor, heads: int) -> Tensor:
        """`[arm, query head, token, d]` to `[key head, row, place, query head of that key head, d]`."""
        (items, length), (arms, _, tokens, d) = self.tags.nodes.shape, states.shape
        if self.take is None:
            rows = states.view(arms, heads, -1, items, tokens // items, d).permute(1, 3, 0, 4, 2, 5)
        else:
            by_token = states.transpose(1, 2).reshape(arms * tokens, heads, -1, d).transpose(0, 1)
            rows = by_token.index_select(1, self.take.to(states.device))
        return rows.reshape(heads, self.count, length, -1, d)

    def scatter(self, rows: Tensor, arms: int) -> Tensor:
        """The way back, to `[arm, token, query head, d]`."""
        if self.back is None:
            tokens = rows.unflatten(1, (len(self.tags.nodes), arms, -1)).permute(2, 1, 3, 4, 0, 5, 6)
        else:
            tokens = rows.flatten(1, 2).transpose(0, 1).index_select(0, self.back.to(rows.device))
        return tokens.reshape(arms, -1, rows.shape[0] * rows.shape[3], rows.shape[4]).contiguous()


def rows_of(forest: Forest, nodes: np.ndarray, arms: int, device: torch.device, endless: bool = False) -> Rows:
    """Rows for the tokens `[arm, node]`. Every tree must have one. With `endless`, sampled tokens will see them too."""
    counts = forest.counts(nodes)
    slots = np.arange(counts.max())
    grid = (np.cumsum(counts) - counts)[:, None] + np.minimum(slots, counts[:, None] - 1)
    own, real = nodes[grid], slots < counts[:, None]
    tags = Tags(own, real * (ENDLESS if endless else forest.ends[own]), forest.positions[own])
    if real.all():
        return Rows(tags, len(counts) * arms)
    take = grid[:, None] + len(nodes) * np.arange(arms)[:, None]
    back = (forest.owners[nodes] * arms + np.arange(arms)[:, None]) * len(slots) + forest.slots(nodes)
    return Rows(tags, len(counts) * arms, sent(take.ravel(), device), sent(back.ravel(), device))
