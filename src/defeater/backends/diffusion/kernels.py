"""Triton kernels for the steps between convolutions and matrix products, whose cost is memory traffic.

Feature maps are `[row, channel, y, x]` in channels-last order. Sums are formed in float32.
"""

# Triton reads a kernel's annotations as part of its signature, so only the constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_PIXELS, _CHANNELS = 64, 64  # one tile
_MOST_CHUNKS = 256


class Measured(NamedTuple):
    """A feature map that stands for `values + bias`, with what a group norm needs to know about it."""

    values: Tensor
    bias: Tensor | None
    moments: Tensor  # [row, channel, chunk, (mean, sum of squared deviations)], over chunks of `span` pixels
    span: int


def measure(x: Tensor, bias: Tensor | None = None) -> Measured:
    """Read `x` once, and write nothing."""
    x = _channels_last(x)
    return Measured(x, bias, *_launch_moments(x, bias, None, None, phased=False))


def add(x: Tensor, bias: Tensor, residual: Tensor) -> Measured:
    """`x + bias + residual`, written over `x`."""
    x = _channels_last(x)
    return Measured(x, None, *_launch_moments(x, bias, _channels_last(residual), x, phased=False))


def interleave(phases: Tensor, bias: Tensor) -> Measured:
    """Weave the four outputs of a folded upsampler, `[row, 4 * channel, y + 1, x + 1]`, into one map twice the size."""
    rows, channels, height, width = phases.shape
    out = phases.new_empty(rows, 2 * height - 2, 2 * width - 2, channels // 4).permute(0, 3, 1, 2)
    return Measured(out, None, *_launch_moments(_channels_last(phases), bias, None, out, phased=True))


def normalise(x: Measured, norm: nn.GroupNorm, silu: bool) -> Tensor:
    rows, channels, height, width = x.values.shape
    pixels, size = height * width, channels // norm.num_groups
    groups = x.moments.new_empty(rows * norm.num_groups, 2)
    _merge[(len(groups),)](x.moments, groups, pixels, x.span, x.moments.shape[2], size, norm.eps, 1024)
    out = torch.empty_like(x.values)
    grid = triton.cdiv(channels, _CHANNELS) * triton.cdiv(pixels, _PIXELS), rows
    _normalise[grid](
        x.values, x.bias, groups, norm.weight, norm.bias, out, pixels, channels, size, silu, _PIXELS, _CHANNELS
    )
    return out


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _launch_moments(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor | None, phased: bool
) -> tuple[Tensor, int]:
    rows, channels, height, width = (x if out is None else out).shape
    pixels = height * width
    span = _PIXELS * max(2, triton.cdiv(pixels, _PIXELS * _MOST_CHUNKS))
    chunks = triton.cdiv(pixels, span)
    moments = x.new_empty(rows, channels, chunks, 2, dtype=torch.float32)
    grid = triton.cdiv(channels, _CHANNELS), chunks, rows
    _moments[grid](x, bias, residual, out, moments, pixels, width, channels, span, phased, _PIXELS, _CHANNELS)
    return moments, span


@triton.jit
def _moments(
    X,
    Bias,
    Residual,
    Out,
    Moments,
    pixels,
    width,
    channels,
    span,
    PHASED: tl.constexpr,
    P: tl.constexpr,
    C: tl.constexpr,
):
    c = tl.program_id(0) * C + tl.arange(0, C)
    chunk, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    origin = tl.zeros([C], tl.float32)
    first, second = tl.zeros([P, C], tl.float32), tl.zeros([P, C], tl.float32)
    for start in range(0, span, P):
        p = chunk * span + start + tl.arange(0, P)
        inside = (p < pixels)[:, None] & (c < channels)[None, :]
        here = ((row * pixels + p) * channels)[:, None] + c[None, :]
        source = here
        if PHASED:
            y, x = p // width, p % width
            cell = (row * (pixels // width // 2 + 1) + (y + 1) // 2) * (width // 2 + 1) + (x + 1) // 2
            source = ((cell * 4 + y % 2 * 2 + x % 2) * channels)[:, None] + c[None, :]
        value = tl.load(X + source, inside, 0.0).to(tl.float32)
        if Bias is not None:
            value += tl.load(Bias + c, c < channels, 0.0).to(tl.float32)[None, :]
        if Residual is not None:
            value += tl.load(Residual + here, inside, 0.0).to(tl.float32)
        if Out is not None:
            stored = value.to(Out.dtype.element_ty)
            tl.store(Out + here, stored, inside)
            value = stored.to(tl.float32)
        if start == 0:
            # Squares about zero would cancel where the mean dwarfs the spread, as it does in SDXL's decoder.
            origin = tl.sum(tl.where(inside, value, 0.0), 0) / tl.minimum(P, pixels - chunk * span)
        value = tl.where(inside, value - origin[None, :], 0.0)
        first += value
        second += value * value
    total, count = tl.sum(first, 0), tl.minimum(span, pixels - chunk * span)
    slot = Moments + ((row * channels + c) * tl.num_programs(1) + chunk) * 2
    tl.store(slot, origin + total / count, c < channels)
    tl.store(slot + 1, tl.sum(second, 0) - total * total / count, c < channels)


@triton.jit(do_not_specialize=["pixels", "span", "chunks", "size"])
def _merge(Moments, Groups, pixels, span, chunks, size, eps, BLOCK: tl.constexpr):
    """Each group's mean and reciprocal standard deviation, from the moments of its channels' chunks."""
    group = tl.program_id(0)
    Moments += group.to(tl.int64) * size * chunks * 2
    first, second = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    origin = tl.load(Moments)
    for start in range(0, size * chunks, BLOCK):
        i = start + tl.arange(0, BLOCK)
        inside = i < size * chunks
        count = tl.where(inside, tl.minimum(span, pixels - i % chunks * span), 0).to(tl.float32)
        gap = tl.load(Moments + 2 * i, inside, 0.0) - origin
        first += count * gap
        second += tl.load(Moments + 2 * i + 1, inside, 0.0) + count * gap * gap
    shift = tl.sum(first) / pixels / size
    tl.store(Groups + 2 * group, origin + shift)
    tl.store(Groups + 2 * group + 1, 1 / tl.sqrt(tl.sum(second) / pixels / size - shift * shift + eps))


@triton.jit(do_not_specialize=["size"])
def _normalise(
    X, Bias, Groups, Gain, Offset, Out, pixels, channels, size, SILU: tl.constexpr, P: tl.constexpr, C: tl.constexpr
):
    across, row = tl.cdiv(channels, C), tl.program_id(1).to(tl.int64)
    c = tl.program_id(0) % across * C + tl.arange(0, C)
    p = tl.program_id(0) // across * P + tl.arange(0, P)
    group = Groups + (row * (channels // size) + c // size) * 2
    mean = tl.load(group, c < channels, 0.0)
    if Bias is not None:
        mean -= tl.load(Bias + c, c < channels, 0.0).to(tl.float32)
    gain = tl.load(group + 1, c < channels, 0.0) * tl.load(Gain + c, c < channels, 0.0).to(tl.float32)
    offset = tl.load(Offset + c, c < channels, 0.0).to(tl.float32)
    inside = (p < pixels)[:, None] & (c < channels)[None, :]
    here = ((row * pixels + p) * channels)[:, None] + c[None, :]
    value = (tl.load(X + here, inside, 0.0).to(tl.float32) - mean[None, :]) * gain[None, :] + offset[None, :]
    if SILU:
        value *= tl.sigmoid(value)
    tl.store(Out + here, value, inside)
