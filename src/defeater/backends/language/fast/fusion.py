"""Equivalents of layers that Transformers spells out in many passes over memory."""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm, silu

from defeater.backends.runtime.devices import has_triton

_LLAMA_LIKE = re.compile(r"(Llama|Mistral|Qwen[23]|Gemma[23]?)(RMSNorm|MLP|Attention)")
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "NewGELUActivation": "tanh-gelu",
    "FastGELUActivation": "tanh-gelu",
    "GELUTanh": "tanh-gelu",
}
_CACHED = 2**17  # numbers
_SLOPE = 2 * math.sqrt(2 / math.pi)


def quicken(model: nn.Module) -> None:
    """Only for a twin that is run without gradients."""
    for module in model.modules():
        # A module with a `forward` of its own has been wrapped by a device map.
        if "forward" not in vars(module) and (forward := _faster(module)):
            module.forward = forward


def kernels_for(tensor: Tensor) -> ModuleType | None:
    """The Triton kernels, where they serve: beside 32-bit products, the passes that they save count for little."""
    if tensor.dtype.itemsize != 2 or not has_triton(tensor.device):
        return None
    from defeater.backends.language.fast import kernels

    return kernels


def _faster(module: Any) -> Callable[..., Any] | None:
    if _ACTIVATIONS.get(type(module).__name__) == "tanh-gelu":
        return _gelu
    match (named := _LLAMA_LIKE.fullmatch(type(module).__name__)) and named.groups():
        case (family, "RMSNorm"):
            return partial(_offset_rms_norm if family.startswith("Gemma") else _rms_norm, module)
        case (_, "MLP") if type(module.act_fn).__name__ in _ACTIVATIONS:
            return partial(_gated_mlp, module)
        case (_, "Attention"):
            return partial(_with_fused_rotation(inspect.unwrap(type(module).forward)), module)
    return None


def _gelu(inputs: Tensor) -> Tensor:
    if inputs.is_cuda or inputs.dtype != torch.float32 or not inputs.is_contiguous():
        return gelu(inputs, approximate="tanh")
    # (1 + tanh u) / 2 is the sigmoid of 2u, which a CPU computes in half the time. It works in place, since
    # fresh memory of this size costs more than the arithmetic.
    slope = inputs.new_tensor(_SLOPE)
    for part in inputs.view(-1).split(_CACHED):
        part.mul_(torch.addcmul(slope, part, part, value=0.044715 * _SLOPE).mul_(part).sigmoid_())
    return inputs


def _rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, inputs.shape[-1:], norm.weight, norm.variance_epsilon)


def _offset_rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs.float(), inputs.shape[-1:], 1 + norm.weight.float(), norm.eps).to(inputs.dtype)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    if mlp.act_fn._forward_pre_hooks or mlp.act_fn._forward_hooks or mlp.gate_proj._forward_hooks:
        return type(mlp).forward(mlp, inputs)  # someone watches a tensor that would be skipped or overwritten
    gate, value, activation = mlp.gate_proj(inputs), mlp.up_proj(inputs), _ACTIVATIONS[type(mlp.act_fn).__name__]
    if kernels := kernels_for(gate):
        return mlp.down_proj(kernels.gated(gate, value, activation))
    return mlp.down_proj((silu(gate, inplace=True) if activation == "silu" else _gelu(gate)).mul_(value))


def _with_fused_rotation(forward: Any) -> Callable[..., Any]:
    """The same code, calling another `apply_rotary_pos_emb`. Patching its module would change the caller's model."""
    stock = forward.__globals__["apply_rotary_pos_emb"]

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return (kernels.rotated if (kernels := kernels_for(query)) else stock)(query, key, cos, sin)

    names = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
    return FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
