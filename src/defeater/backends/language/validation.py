"""Refusing edits that do not fit their site or their items, before anything runs."""

from collections.abc import Sequence
from dataclasses import replace

from defeater.backends.interface import Add, Arm, Edit, Latents
from defeater.backends.language.prompts import Prompt
from defeater.backends.language.sites import Sites
from defeater.errors import InputError
from defeater.study.positions import Positions


def placed(arms: Sequence[Arm], sites: Sites, prompts: Sequence[Prompt]) -> list[Arm]:
    """The arms with canonical sites."""
    counts: dict[Positions, set[int]] = {}

    def place(edit: Edit) -> Edit:
        if edit.positions not in counts:
            counts[edit.positions] = {len(prompt.chosen(edit.positions)) for prompt in prompts}
        site = sites.resolve(edit.site)
        _check(edit, sites[site].width, len(prompts), counts[edit.positions])
        if isinstance(edit, Add):
            site = site.removesuffix(":update")  # the same edit, which then needs no pass through the module
        return edit if site == edit.site else replace(edit, site=site)

    return [Arm(arm.name, tuple(map(place, arm.edits))) for arm in arms]


def _check(edit: Edit, width: int, items: int, counts: set[int]) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{cause}, but {edit.site} has width {width}", "Use one that was made for this site.")

    if isinstance(edit, Add):
        shape, rank = edit.vector.shape, width
    else:
        if isinstance(edit.read, Latents):
            sae, rank = edit.read.sae, len(edit.read.ids)
            if sae.d_in != width:
                raise refuse(f"the SAE reads {sae.d_in} numbers")
            if outside := [latent for latent in edit.read.ids if not 0 <= latent < sae.width]:
                raise InputError(f"the SAE has no latent {outside[0]}", f"Choose ids from 0 to {sae.width - 1}.")
        else:
            rank = width if edit.read is None else len(edit.read)
        for rows in (edit.read, edit.write):
            if rows is not None and not isinstance(rows, Latents) and rows.shape != (rank, width):
                raise refuse(f"the directions have shape {rows.shape}")
        shape = edit.values.shape
    if shape[-1:] != (rank,):
        raise refuse(f"the edit's values have shape {shape}")
    if shape[:-1] not in [(), (items,), *([(items, *counts)] if len(counts) == 1 else [])]:
        raise InputError(
            f"the edit's values have shape {shape}, for {items} items with {sorted(counts)} chosen positions",
            "Give one row for all, one for each item, or one for each item and chosen position.",
        )
