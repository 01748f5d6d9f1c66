"""The one definition of an outlier position, for training, evaluation, doses and examples alike.

Language models park attention on a few positions whose activations are many times larger than the rest. Left in, they
hold nearly all the variance, so that a dictionary which knows only those positions looks perfect.
"""

import torch
from torch import Tensor

# Pythia-70M's sinks, the mildest known, have 8 times the median norm. Other positions stay within about 3 times.
OUTLIER_RATIO = 5.0


def norms(activations: Tensor) -> Tensor:
    return torch.linalg.vector_norm(activations, dim=-1, dtype=torch.float32)


def median_norm(activations: Tensor) -> float:
    return float(norms(activations).median())


def ordinary(activations: Tensor, median: float) -> Tensor:
    """Which positions of `[..., d]` are no outliers. Those that are not finite stay, so that nothing hides them."""
    sizes = norms(activations)
    # Where most positions are zero, the median says nothing about the scale of the others.
    return (sizes <= OUTLIER_RATIO * median) | ~sizes.isfinite() | (median == 0)
