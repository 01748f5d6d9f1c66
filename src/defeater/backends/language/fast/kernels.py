"""Triton kernels for the steps between a language model's matrix products. Sums are formed in float32."""

# Triton reads a kernel's annotations as part of its signature, so only the constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from defeater.backends.runtime.gating import gated

__all__ = ["attended", "gated", "log_total", "rotated"]


def rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary positions on `[arm, head, token, d]`. The angles are `[arm or 1, token, d]`, with equal halves."""
    arms, heads, tokens, d = query.shape
    query, key = query.transpose(1, 2).contiguous(), key.transpose(1, 2).contiguous()
    turned, shared = (torch.empty_like(query), torch.empty_like(key)), key.shape[2]
    with torch.cuda.device_of(query):
        _rotate[(arms * tokens,)](
            query, key, *turned, cos.contiguous(), sin.contiguous(), cos.numel() // d, heads, shared, d // 2
        )
    return turned[0].transpose(1, 2), turned[1].transpose(1, 2)


def log_total(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _log_total[(out.numel(),)](logits.contiguous(), out, logits.shape[-1], 2048)
    return out


def attended(
    queries: Tensor, segments: Sequence[Sequence[Tensor]], mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    """Softmax attention over the keys and values of each segment in turn, in the layouts of `attention`."""
    queries = queries.contiguous()
    _, rows, places, group, d = queries.shape
    out, start = torch.empty_like(queries), 0
    so_far = queries.new_empty((queries.numel() // d, 2), dtype=torch.float32)
    for keys, values in segments:
        heads, groups, count, _ = keys.shape
        if keys.stride() != values.stride() or keys.stride(3) != 1:
            keys, values = keys.contiguous(), values.contiguous()
        asking = rows // groups * places * group  # the queries that share these keys
        block, warps = (4, 1) if asking <= 8 else (16, 2) if asking <= 32 else (64, 4)
        with torch.cuda.device_of(queries):
            _attend[(heads * groups * triton.cdiv(asking, block),)](
                *(queries, keys, values, mask, out, so_far),
                *keys.stride()[:3],
                *(groups, groups // len(mask), asking, places, group, start, count, mask.shape[-1], scale, cap),
                *(d, max(16, triton.next_power_of_2(d)), block, 16),
                num_warps=warps,
                num_stages=1,
            )
        start += count
    return out


@triton.jit(do_not_specialize=["angles"])
def _rotate(Q, K, OutQ, OutK, Cos, Sin, angles, HEADS: tl.constexpr, SHARED: tl.constexpr, HALF: tl.constexpr):
    token, c = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    angle = token % angles * 2 * HALF + c
    cos, sin = tl.load(Cos + angle, c < HALF).to(tl.float32), tl.load(Sin + angle, c < HALF).to(tl.float32)
    _turn(Q, OutQ, token, c, cos, sin, HEADS, HALF)
    _turn(K, OutK, token, c, cos, sin, SHARED, HALF)


@triton.jit
def _turn(X, Out, token, c, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    here, inside = (token * HEADS + head) * 2 * HALF + c, (head < HEADS) & (c < HALF)
    first, second = tl.load(X + here, inside).to(tl.float32), tl.load(X + here + HALF, inside).to(tl.float32)
    tl.store(Out + here, _rounded(first * cos, Out) - _rounded(second * sin, Out), inside)
    tl.store(Out + here + HALF, _rounded(second * cos, Out) + _rounded(first * sin, Out), inside)


@triton.jit
def _rounded(value, Out):
    """Where the model's own code rounds, so that both paths give the same number."""
    return value.to(Out.dtype.element_ty).to(tl.float32)


@triton.jit
def _log_total(X, Out, width, BLOCK: tl.constexpr):
    X += tl.program_id(0).to(tl.int64) * width
    peak, total = tl.full([], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        logits = tl.load(X + c, c < width, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(logits))
        total, peak = total * tl.exp(peak - higher) + tl.exp(logits - higher), higher
    tl.store(Out + tl.program_id(0), peak + tl.log(tl.sum(total)))


@triton.jit(do_not_specialize=["groups", "per_item", "asking", "places", "group", "start", "count", "all_keys"])
def _attend(
    Queries,
    Keys,
    Values,
    Mask,
    Out,
    SoFar,
    head_stride,
    group_stride,
    key_stride,
    groups,
    per_item,
    asking,
    places,
    group,
    start,
    count,
    all_keys,
    scale,
    cap,
    D: tl.constexpr,
    PADDED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """Goes on from the output, peak score and total weight that the earlier segments left for each query."""
    shared = (tl.program_id(0) // tl.cdiv(asking, M)).to(tl.int64)  # the head and group, whose keys these queries share
    m, c = tl.program_id(0) % tl.cdiv(asking, M) * M + tl.arange(0, M), tl.arange(0, PADDED)[None, :]
    query, real = shared * asking + m, m < asking
    here, inside = query[:, None] * D + c, real[:, None] & (c < D)
    queries = tl.load(Queries + here, inside, 0.0)
    # A finite floor, since a query may see no key of a segment.
    peak = tl.load(SoFar + 2 * query, real & (start > 0), -3e38)
    total = tl.load(SoFar + 2 * query + 1, real & (start > 0), 0.0)
    mixed = tl.load(Out + here, inside & (start > 0), 0.0).to(tl.float32) * total[:, None]
    origin = shared // groups * head_stride + shared % groups * group_stride
    Mask += (shared % groups // per_item * places + m // group % places)[:, None] * all_keys + start
    for first in range(0, count, N):
        n = first + tl.arange(0, N)
        there, known = origin + n[:, None] * key_stride + c, (n < count)[:, None] & (c < D)
        scores = tl.dot(queries, tl.trans(tl.load(Keys + there, known, 0.0))) * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        scores += tl.load(Mask + n[None, :], (n < count)[None, :], float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        mixed = tl.dot(weights.to(queries.dtype), tl.load(Values + there, known, 0.0), mixed * kept[:, None])
        peak, total = higher, total * kept + tl.sum(weights, 1)
    tl.store(Out + here, mixed / tl.maximum(total, 1.0)[:, None], inside)
    tl.store(SoFar + 2 * query, peak, real)
    tl.store(SoFar + 2 * query + 1, total, real)
