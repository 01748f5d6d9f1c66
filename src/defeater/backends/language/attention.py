"""Attention over keys and values that many rows share, without copying them.

The model sees a batch as `[arm, token]` with no padding. Only here are tokens gathered into rows, one for each item,
arm and copy, in that order. A row attends to several *segments*: its item's prefix, its arm's edited tokens, its own
sampled tokens. Rows never meet in one product with a mask between them, so a NaN in one arm cannot reach another.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from defeater.backends.language.forest import Forest

NAME = "defeater"


@dataclass(frozen=True, eq=False)
class Tags:
    """`[item, token]`. A key is seen by the queries whose node lies in `[node, end)`, so an end of 0 hides it."""

    nodes: np.ndarray
    ends: np.ndarray
    positions: np.ndarray

    def first(self, count: int) -> "Tags":
        return Tags(self.nodes[:, :count], self.ends[:, :count], self.positions[:, :count])


class Segment(NamedTuple):
    keys: Tensor  # `[head, group, token, d]`, where each group serves as many consecutive rows
    values: Tensor
    tags: Tags


@dataclass(frozen=True)
class Rows:
    tags: Tags
    count: int
    take: Tensor  # for each place in the rows, its token
    back: Tensor  # for each token, its place in the rows


def rows_of(forest: Forest, nodes: np.ndarray, arms: int, device: torch.device, endless: bool = False) -> Rows:
    """Rows for the tokens `[arm, node]`. Every tree must have one. With `endless`, sampled tokens will see them too."""
    counts = forest.counts(nodes)
    slots = np.arange(counts.max())
    grid = (np.cumsum(counts) - counts)[:, None] + np.minimum(slots, counts[:, None] - 1)
    own, real = nodes[grid], slots < counts[:, None]
    tags = Tags(own, real * (np.iinfo(int).max if endless else forest.ends[own]), forest.positions[own])
    take = grid[:, None] + len(nodes) * np.arange(arms)[:, None]
    back = (forest.owners[nodes] * arms + np.arange(arms)[:, None]) * len(slots) + forest.slots(nodes)
    return Rows(tags, len(counts) * arms, *(torch.from_numpy(one.ravel()).to(device) for one in (take, back)))


@dataclass
class Attention:
    """One forward pass's attention. `segments` gets a layer's index and its new keys, and says what it attends to."""

    rows: Rows
    segments: Callable[[int, Segment], Sequence[Segment]]
    layer: int = -1
    calls: int = 0
    _masks: dict[object, Tensor | None] = field(default_factory=dict)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        self.calls += 1
        rows, heads = self.rows, key.shape[1]

        def gathered(states: Tensor) -> Tensor:
            tokens = states.transpose(1, 2).reshape(-1, heads, states.shape[1] // heads * states.shape[-1])
            picked = tokens.transpose(0, 1).index_select(1, rows.take.to(states.device))
            return picked.view(heads, rows.count, -1, states.shape[-1])

        segments = self.segments(self.layer, Segment(gathered(key), gathered(value), rows.tags))
        queries, scale = gathered(query), query.shape[-1] ** -0.5 if scaling is None else scaling
        length = rows.tags.nodes.shape[1]
        shared = sum(segment.keys.shape[2] for segment in segments if segment.keys.shape[1] < rows.count)
        # Copying a prefix that is no longer than a row costs little, and opens the way to the fused kernel.
        fused = softcap is None and s_aux is None and length > 1 and shared <= length
        mask = self._mask(segments, sliding_window, queries, fused)
        if fused:
            mixed = _fused(queries, segments, mask, scale, length)
        else:
            assert mask is not None
            mixed = _by_segment(queries, segments, mask, scale, softcap, s_aux)
        tokens = mixed.reshape(heads, rows.count * length, -1).transpose(0, 1).index_select(0, rows.back.to(key.device))
        return tokens.view(query.shape[0], query.shape[2], query.shape[1], -1)

    def _mask(self, segments: Sequence[Segment], window: int | None, queries: Tensor, fused: bool) -> Tensor | None:
        """Added to the scores: `[item, 1, query, 1, key]`, or by row for the fused kernel. None is causal."""
        name = (*(segment.tags for segment in segments), window, queries.shape, queries.device, fused)
        if name not in self._masks:
            own = self.rows.tags
            nodes, ends, positions = (
                np.hstack([getattr(segment.tags, part) for segment in segments])[:, None]
                for part in ("nodes", "ends", "positions")
            )
            items, length = own.nodes.shape
            chain = ((ends == 0) | (ends > own.nodes[:, -1:, None])).all() and (window or length) >= length
            if fused and chain and [segment.tags for segment in segments] == [own]:
                self._masks[name] = None
                return None
            seen = (nodes <= own.nodes[..., None]) & (own.nodes[..., None] < ends)
            if window:
                seen &= own.positions[..., None] - positions < window
            mask = torch.from_numpy(seen).to(queries.device)[:, None, :, None]
            mask = torch.where(mask, 0.0, -torch.inf)
            if fused:
                mask = mask.to(queries.dtype).expand(-1, self.rows.count // items, -1, queries.shape[2] // length, -1)
                mask = mask.reshape(1, self.rows.count, queries.shape[2], -1)
            self._masks[name] = mask
        return self._masks[name]


def _fused(queries: Tensor, segments: Sequence[Segment], mask: Tensor | None, scale: float, length: int) -> Tensor:
    def joined(parts: list[Tensor]) -> Tensor:
        rows = queries.shape[1]
        whole = [part if part.shape[1] == rows else part.repeat_interleave(rows // part.shape[1], 1) for part in parts]
        return torch.cat(whole, 2) if len(whole) > 1 else whole[0]

    keys, values = joined([one.keys for one in segments]), joined([one.values for one in segments])
    if mask is not None:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    by_head = queries.flatten(0, 1).unflatten(1, (length, -1)).transpose(1, 2)
    keys, values = (one.flatten(0, 1)[:, None].expand(-1, by_head.shape[1], -1, -1) for one in (keys, values))
    return scaled_dot_product_attention(by_head, keys, values, is_causal=True, scale=scale).transpose(1, 2)


def _by_segment(
    queries: Tensor, segments: Sequence[Segment], mask: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    heads, rows, places, _ = queries.shape
    parts = [_scores(queries.view(heads * one.keys.shape[1], -1, queries.shape[-1]), one.keys) for one in segments]
    scores = torch.cat([part.view(heads, rows, places, -1) for part in parts], -1).mul_(scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    items, _, length, _, keys = mask.shape
    scores = scores.view(heads, items, rows // items, length, -1, keys).add_(mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(heads, 1, 1, 1, -1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., :keys].to(queries.dtype).split([part.shape[-1] for part in parts], -1)
    mixed = None
    for part, segment in zip(weights, segments, strict=True):
        values = segment.values.flatten(0, 1)
        part = part.reshape(len(values), -1, values.shape[1])
        if mixed is None:
            mixed = part @ values
        elif values.shape[1] == 1:
            mixed.view(len(values), -1, values.shape[-1]).addcmul_(part, values)
        else:
            mixed.view(len(values), -1, values.shape[-1]).baddbmm_(part, values)
    assert mixed is not None
    return mixed


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as the fused kernels keep them."""
    keys = keys.flatten(0, 1).mT
    if queries.is_cuda and queries.dtype.itemsize == 2:
        return torch.bmm(queries, keys, out_dtype=torch.float32)
    return queries.float() @ keys.float()


current: ContextVar[Attention] = ContextVar("attention")


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    return current.get()(query, key, value, **options), None


transformers.AttentionInterface.register(NAME, _attend)
