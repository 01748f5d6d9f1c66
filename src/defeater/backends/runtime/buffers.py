"""The buffers of activations on which SAEs are trained."""

from collections.abc import Iterator, Sequence
from itertools import chain

from torch import Tensor

from defeater.backends.runtime.memory import free_bytes
from defeater.errors import InputError
from defeater.sae.family import Member


def refuse_too_large(members: Sequence[Member], checking: Sequence[Tensor]) -> None:
    """Before the model's pass, which may take hours. `checking` gives each site's width and device."""
    widths, recipe = [site.shape[1] for site in checking], members[0].recipe
    matrices = [member.recipe.width * widths[member.site] for member in members]
    step = max(member.recipe.batch * (member.recipe.width + 4 * widths[member.site]) for member in members)
    # Two matrices with two moments each, and the gradients of the one SAE whose step it is.
    needed = 4 * (6 * sum(matrices) + 2 * max(matrices) + step + recipe.tokens // recipe.fills * sum(widths))
    if needed > (free := sum(map(free_bytes, {site.device for site in checking}))):
        raise InputError(
            f"training needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free",
            "Lower `width`, `batch` or `buffer`, or train fewer SAEs at a time.",
        )


def gathered(parts: Iterator[list[Tensor]], positions: int) -> list[Tensor]:
    """Each site's parts, end to end, never held twice. `positions` is the first site's; a finer grid has more."""
    opening = next(parts)
    sizes = [positions * len(part) // max(1, len(opening[0])) for part in opening]
    buffers = [part.new_empty(size, part.shape[1]) for part, size in zip(opening, sizes, strict=True)]
    filled = [0] * len(buffers)
    for by_site in chain([opening], parts):
        for site, part in enumerate(by_site):
            buffers[site][filled[site] : filled[site] + len(part)] = part
            filled[site] += len(part)
    return buffers
