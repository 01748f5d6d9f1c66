"""The Triton kernel that text and pictures share: the gate of a feed-forward layer."""

# Triton reads a kernel's annotations as part of its signature, so only the constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def gated(gate: Tensor, value: Tensor, activation: str) -> Tensor:
    """`value` times the "silu", "gelu" or "tanh-gelu" of `gate`. They may be halves of one tensor's last axis."""
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    gates, values = gate.view(-1, width), value.view(-1, width)
    with torch.cuda.device_of(gate):  # Triton launches on the current device, wherever the tensors are
        grid = (gates.shape[0] * math.ceil(width / _BLOCK),)
        _gated[grid](gates, values, out, gates.stride(0), values.stride(0), width, activation, _BLOCK)
    return out


@triton.jit
def _gated(Gate, Value, Out, gate_stride, value_stride, width, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    across = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    c = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(Gate + row * gate_stride + c, c < width).to(tl.float32)
    value = tl.load(Value + row * value_stride + c, c < width).to(tl.float32)
    if ACTIVATION == "gelu":
        share = 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "tanh-gelu":
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    else:
        share = tl.sigmoid(gate)
    activated = (gate * share).to(Out.dtype.element_ty)  # rounded, as the stock layers round it
    tl.store(Out + row * width + c, value * activated.to(tl.float32), c < width)
