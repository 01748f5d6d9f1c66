"""Fused equivalents of two functions that Transformers spells out in many passes over memory."""

import math
from functools import partial

import torch
from torch import Tensor, nn

_CACHED = 2**17  # numbers
_SLOPE = 2 * math.sqrt(2 / math.pi)


def quicken(model: nn.Module) -> None:
    """Only for a twin that is run without gradients."""
    for module in model.modules():
        kind = type(module).__name__
        if "forward" in vars(module):
            continue  # a device map has wrapped it
        if kind in ("NewGELUActivation", "FastGELUActivation", "GELUTanh"):
            module.forward = _gelu
        elif kind in ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"):
            module.forward = partial(_rms_norm, module)


def _gelu(inputs: Tensor) -> Tensor:
    if inputs.is_cuda or inputs.dtype != torch.float32 or not inputs.is_contiguous():
        return nn.functional.gelu(inputs, approximate="tanh")
    # (1 + tanh u) / 2 is the sigmoid of 2u, which a CPU computes in half the time. It works in place, since
    # fresh memory of this size costs more than the arithmetic.
    slope = inputs.new_tensor(_SLOPE)
    for part in inputs.view(-1).split(_CACHED):
        part.mul_(torch.addcmul(slope, part, part, value=0.044715 * _SLOPE).mul_(part).sigmoid_())
    return inputs


def _rms_norm(module: nn.Module, inputs: Tensor) -> Tensor:
    return nn.functional.rms_norm(inputs, inputs.shape[-1:], module.weight, module.variance_epsilon)  # type: ignore[arg-type]
