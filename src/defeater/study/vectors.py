"""A direction stored in a file."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from defeater.errors import InputError

_FIX = "Save one float32 vector with `numpy.save`, or as the only tensor of a .safetensors file."


def read_direction(path: Path, width: int) -> np.ndarray:
    """The file's vector, at unit length."""
    try:
        (stored,) = load_file(path).values() if path.suffix == ".safetensors" else [np.load(path, allow_pickle=False)]
        vector = np.squeeze(np.asarray(stored, dtype=np.float64))
    except (OSError, EOFError, ValueError, TypeError, SafetensorError):
        raise InputError("it does not hold exactly one array of numbers", _FIX, path) from None
    if vector.shape != (width,):
        raise InputError(f"its shape is {vector.shape}, and the site is {width} wide", _FIX, path)
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise InputError("the vector is zero or not finite, so it has no direction", _FIX, path)
    return (vector / length).astype(np.float32)
