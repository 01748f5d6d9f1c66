"""Where a model runs, and with what arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from defeater.errors import InputError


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


def gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
