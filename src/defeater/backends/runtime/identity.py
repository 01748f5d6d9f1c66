"""Whether a model that the caller loaded is the one that the study pinned."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from defeater.errors import ChangedError


def refuse_other_weights(loaded: Any, files: Sequence[Path]) -> None:
    """Each parameter must be a stored tensor. They are matched by content, because loading renames them."""
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    parts = getattr(model, "components", {"": model}).values()
    modules = [part if isinstance(part, torch.nn.Module) else getattr(part, "model", None) for part in parts]
    parameters = [named for module in modules if module is not None for named in module.named_parameters()]
    dtypes = {parameter.dtype for _, parameter in parameters}
    stored = {_digest(tensor.to(dtype)) for tensor in _tensors(files) for dtype in dtypes}
    for name, parameter in parameters:
        if _digest(parameter) not in stored:
            raise ChangedError(
                f"the model handed to `run` is not the frozen one: its {name} is not among the pinned weights",
                "Load it from the study's source and revision, or save it and name that folder in the study.",
            )


def _tensors(files: Sequence[Path]) -> Iterator[torch.Tensor]:
    for path in files:
        if path.suffix == ".bin":
            yield from torch.load(path, map_location="cpu", weights_only=True, mmap=True).values()
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield from map(file.get_tensor, file.keys())


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()
