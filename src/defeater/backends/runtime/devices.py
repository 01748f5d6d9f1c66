"""Where a model runs, and with what arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from defeater.errors import InputError
from defeater.progress import log

_INLINE_BYTES = 2**16  # CUDA queues a copy of up to this size from any memory, and a larger one only from pinned memory


def choose_device(name: str | None) -> torch.device:
    """The named device, with its index. None and "auto" mean CUDA if there is one."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"there is no device {name!r} here", 'Name one such as "cpu", "cuda" or "cuda:1".') from error


@contextmanager
def tensor_float32(products: bool, convolutions: bool) -> Iterator[None]:
    """Allow or forbid TF32 on CUDA, whatever the caller's process has set, and put its settings back."""
    switches = {torch.backends.cuda.matmul: products, torch.backends.cudnn.conv: convolutions}  # type: ignore[attr-defined]
    before = {switch: switch.fp32_precision for switch in switches}
    try:
        for switch, allowed in switches.items():
            switch.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        for switch, precision in before.items():
            switch.fp32_precision = precision


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """On a GPU, make it the current one, and leave out cuDNN's attention, which compiles anew for every shape."""
    if device.type != "cuda":
        yield
        return
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.cuda.device(device), sdpa_kernel(kernels):
        yield


def sent(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """On the device. A plain copy to a GPU would wait for all the work queued there, and then leave it idle."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return (tensor.pin_memory() if tensor.nbytes > _INLINE_BYTES else tensor).to(device, non_blocking=True)


@cache
def has_triton(device: torch.device) -> bool:
    if device.type != "cuda" or not find_spec("triton"):
        return False
    from defeater.backends.runtime.gating import gated

    try:
        ones = torch.ones(16, dtype=torch.float16, device=device)
        gated(ones, ones, "silu")
    except Exception as error:  # no C compiler, or a GPU that Triton does not know
        log.warning("The fused GPU kernels could not be built, so this will take longer (%s).", error)
        return False
    return True


def gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
