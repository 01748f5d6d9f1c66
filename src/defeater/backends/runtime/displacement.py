"""The arithmetic of an edit, for text and pictures alike."""

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import Add, Edit, Latents
from defeater.backends.runtime.devices import sent


def displacement(edit: Edit, seen: Tensor, items: Tensor, slots: Tensor) -> Tensor:
    """What `edit` adds to the activations `seen` (`[row, position, d]`), in float32 and broadcastable to their shape.

    `items` (`[row]`) is each row's index among the measured items, and `slots` (`[row, position]`) each position's
    rank among the edit's chosen ones. The caller masks the positions that were not chosen.
    """

    def on_device(array: np.ndarray) -> Tensor:
        return sent(array, seen.device, torch.float32)

    def by_position(array: np.ndarray) -> Tensor:
        values = on_device(array)
        if values.ndim == 1:
            return values
        rows = sent(items, seen.device)
        return values[rows, None] if values.ndim == 2 else values[rows[:, None], slots]

    if isinstance(edit, Add):
        return by_position(edit.vector)
    seen, wanted = seen.float(), by_position(edit.values)
    if edit.read is None:
        return edit.strength * (wanted - seen)
    if isinstance(edit.read, Latents):
        sae, ids = edit.read.sae.to(seen.device), list(edit.read.ids)
        gap, rows = (wanted - sae.encode(seen)[..., ids]) * sae.output_scale(seen), sae.directions[ids]
    else:
        rows = on_device(edit.read)
        gap = wanted - seen @ rows.T
    return edit.strength * gap @ (rows if edit.write is None else on_device(edit.write))
