"""Attention over keys and values that many rows share, without copying them.

A row attends to several *segments*: its item's prefix, its arm's edited tokens, its own sampled tokens. Rows never
meet in one product with a mask between them, so a NaN in one arm cannot reach another.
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

from defeater.backends.language.fast.fusion import kernels_for
from defeater.backends.language.fast.rows import Rows, Tags
from defeater.backends.runtime.devices import sent

NAME = "defeater"


class Segment(NamedTuple):
    keys: Tensor  # `[head, group, token, d]`, where each group serves as many consecutive rows
    values: Tensor
    tags: Tags

    def compact(self) -> "Segment":
        return Segment(self.keys.contiguous(), self.values.contiguous(), self.tags)


# Given a layer's index and its new keys and values, says what that layer attends to.
Segments = Callable[[int, Segment], Sequence[Segment]]


@dataclass
class Attention:
    """One forward pass's attention. The options are those that Transformers passes to any attention function."""

    rows: Rows
    segments: Segments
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
        own = Segment(rows.gather(key, heads).squeeze(3), rows.gather(value, heads).squeeze(3), rows.tags)
        segments, queries = self.segments(self.layer, own), rows.gather(query, heads)
        scale, length = query.shape[-1] ** -0.5 if scaling is None else scaling, queries.shape[2]
        shared = sum(segment.keys.shape[2] for segment in segments if segment.keys.shape[1] < rows.count)
        # Copying a prefix that is no longer than a row costs little, and opens the way to the fused kernel.
        fused = softcap is None and s_aux is None and length > 1 and shared <= length

        kind = (*(segment.tags for segment in segments), sliding_window, queries.shape, queries.device, fused)
        if kind not in self._masks:
            self._masks[kind] = _mask(rows.tags, [one.tags for one in segments], sliding_window, queries, fused)
        if (mask := self._masks[kind]) is None:
            mixed = _causal(queries, own, scale)
        elif fused:
            mixed = _joined(queries, segments, mask, scale)
        elif s_aux is None and (kernels := kernels_for(queries)):
            mixed = kernels.attended(queries, [segment[:2] for segment in segments], mask, scale, softcap)
        else:
            mixed = _by_segment(queries, segments, mask, scale, softcap, s_aux)
        return rows.scatter(mixed, len(query))


def _mask(own: Tags, keys: list[Tags], window: int | None, queries: Tensor, fused: bool) -> Tensor | None:
    """Added to the scores: `[item, 1, place, 1, key]`, or by row for the fused kernel. None is plainly causal."""
    items, length = own.nodes.shape
    unbranched = ((own.ends == 0) | (own.ends > own.nodes[:, -1:])).all()
    if fused and unbranched and keys == [own] and (window or length) >= length:
        return None
    nodes, ends, positions = (
        sent(np.hstack([getattr(tags, part) for tags in keys]), queries.device)[:, None]
        for part in ("nodes", "ends", "positions")
    )
    asking = sent(own.nodes, queries.device)[..., None]
    seen = (nodes <= asking) & (asking < ends)
    if window:
        seen &= positions > sent(own.positions - window, queries.device)[..., None]
    mask = torch.where(seen, 0.0, -torch.inf)[:, None, :, None]
    if not fused:
        return mask
    _, rows, _, group, _ = queries.shape
    return mask.to(queries.dtype).expand(-1, rows // items, -1, group, -1).reshape(1, rows, length * group, -1)


def _causal(queries: Tensor, own: Segment, scale: float) -> Tensor:
    keys, values = own.keys.transpose(0, 1), own.values.transpose(0, 1)
    by_head = queries.permute(1, 0, 3, 2, 4).flatten(1, 2)
    if queries.is_cuda and queries.dtype.itemsize > 2:  # no fused float32 kernel shares key heads
        keys, values = (one.repeat_interleave(queries.shape[3], 1) for one in (keys, values))
    grouped = keys.shape[1] < by_head.shape[1]
    mixed = scaled_dot_product_attention(by_head, keys, values, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed.unflatten(1, (len(queries), -1)).permute(1, 0, 3, 2, 4)


def _joined(queries: Tensor, segments: Sequence[Segment], mask: Tensor, scale: float) -> Tensor:
    def joined(parts: list[Tensor]) -> Tensor:
        rows = queries.shape[1]
        whole = [part if part.shape[1] == rows else part.repeat_interleave(rows // part.shape[1], 1) for part in parts]
        return torch.cat(whole, 2) if len(whole) > 1 else whole[0]

    keys, values = joined([one.keys for one in segments]), joined([one.values for one in segments])
    mixed = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=scale)
    return mixed.unflatten(2, queries.shape[2:4])


def _by_segment(
    queries: Tensor, segments: Sequence[Segment], mask: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    queries = queries.contiguous()
    heads, rows, length, group, _ = queries.shape
    parts = [_scores(queries, one.keys.flatten(0, 1)).view(*queries.shape[:-1], -1) for one in segments]
    scores = torch.cat(parts, -1).mul_(scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    scores.view(heads, len(mask), rows // len(mask), length, group, -1).add_(mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(heads, 1, 1, group, 1).expand(-1, rows, length, -1, -1)], -1)
    weights = scores.softmax(-1)[..., : mask.shape[-1]].to(queries.dtype).split([one.shape[-1] for one in parts], -1)
    first, *rest = [
        (part.reshape(heads * one.values.shape[1], -1, part.shape[-1]), one.values.flatten(0, 1))
        for part, one in zip(weights, segments, strict=True)
    ]
    mixed = torch.bmm(*first)
    for part, values in rest:
        total = mixed.view(len(values), -1, values.shape[-1])
        (total.addcmul_ if values.shape[1] == 1 else total.baddbmm_)(part, values)
    return mixed.view(*queries.shape[:-1], -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as the fused kernels keep them."""
    return torch.bmm(queries.view(len(keys), -1, keys.shape[-1]).float(), keys.float().mT)


current: ContextVar[Attention] = ContextVar("attention")


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    return current.get()(query, key, value, **options), None


transformers.AttentionInterface.register(NAME, _attend)
