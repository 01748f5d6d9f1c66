"""Matching the latents of two SAEs."""

import torch
from scipy import sparse
from torch import Tensor

from defeater.rules import matching
from defeater.sae.dictionary import Dictionary


def match_latents(
    sae: Dictionary,
    other: Dictionary,
    x: Tensor | None = None,
    other_x: Tensor | None = None,
    *,
    one_to_one: bool = False,
) -> matching.Matches:
    """Each latent's counterpart in `other`: by direction, or by activations on `x` if it is given.

    `other_x` holds the same positions at the other SAE's site, where that is another layer or model.
    """
    if x is None:
        return matching.by_geometry(sae.directions.cpu().numpy(), other.directions.cpu().numpy(), one_to_one)
    return matching.by_activations(codes(sae, x), codes(other, x if other_x is None else other_x), one_to_one)


def split_latents(narrow: Dictionary, wide: Dictionary, x: Tensor, containment: float = 0.8) -> list[matching.Split]:
    """For each latent of `narrow`, the latents of `wide` into which it splits on the activations `x`."""
    return matching.splits(codes(narrow, x), codes(wide, x), containment)


def codes(sae: Dictionary, x: Tensor) -> sparse.csc_array:
    """The latents `[position, width]` of `[..., position, d]`, never all dense at once."""
    x = torch.atleast_2d(x.detach())
    parts = x.reshape(-1, *x.shape[-2:]) if sae.couples_positions else x.flatten(0, -2).split(sae.rows_at_once)
    return sparse.vstack([sparse.csr_array(sae.encode(part).cpu().numpy()) for part in parts]).tocsc()
