"""An SAE's files, opened without running any code that they may hold."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from defeater.errors import InputError


@dataclass(frozen=True)
class Stored:
    state: dict[str, Any]  # the weight file's entries, tensors in float32
    config: dict[str, Any]
    outer_config: dict[str, Any]  # one folder up, where sparsify names the model
    path: str  # the source and the weight file's path in it, since some publishers name the site nowhere else
    folder: str  # the name of the folder that holds the weights
    k: int | None  # the user's, for formats that store none

    def __getitem__(self, name: str) -> Tensor:
        if not isinstance(tensor := self.state.get(name), Tensor):
            raise InputError(f"it holds no tensor {name!r}", "Download or save the SAE again.")
        return tensor


def not_built(variant: str) -> InputError:
    return InputError(
        f"it holds {variant}, which defeater does not read",
        "Use a ReLU, gated, JumpReLU, TopK or BatchTopK autoencoder; docs/saes.md lists the formats.",
    )


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path.name} cannot be read as JSON ({error})", "Download or save the SAE again.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path.name} is not a table of settings", "Download or save the SAE again.")
    return config


def read_state(path: Path) -> dict[str, Any]:
    try:
        state = _entries(path)
    except Exception as error:  # each of the three readers has its own ways to fail on a damaged file
        if isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error):
            raise InputError(
                f"{path.name} is not plain tensors: it is damaged, or holds pickled objects that would run code",
                "Ask its author for a plain state dict or a safetensors file.",
            ) from error
        raise InputError(f"{path.name} cannot be read ({error})", "Download or save the SAE again.") from error
    return {
        name: value.detach().float() if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in state.items()
    }


def _entries(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    state = torch.load(path, map_location="cpu", weights_only=True)
    return dict(state.get("state_dict", state))
