"""Edits and reads as hooks. Both paths show a site as `[arm, token, d]`, and say which node each token is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import Activations, Add, Arm, Clamp, Edit, Latents
from defeater.backends.language.forest import Forest
from defeater.backends.language.sites import Sites
from defeater.backends.runtime.devices import sent
from defeater.backends.runtime.displacement import displacement
from defeater.backends.runtime.hooks import Stop, Visitor

Visit = tuple[str, Visitor]


def shape(arm: Arm) -> Hashable:
    """Equal for arms that edit the same tokens at the same sites, and so can run as one batch."""
    return tuple((edit.site, edit.positions, edit.reply) for edit in arm.edits)


def alike(arms: Sequence[Arm]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, arm in enumerate(arms):
        groups.setdefault(shape(arm), []).append(index)
    return list(groups.values())


def editing(
    sites: Sites, forest: Forest, arms: Sequence[Arm], nodes: np.ndarray, sampled: np.ndarray | bool = False
) -> list[Visit]:
    """The edits of arms of one shape. For tokens that were `sampled`, `nodes` only say whose they are."""
    visits: list[Visit] = []
    for edits in zip(*(arm.edits for arm in arms), strict=True):
        first = edits[0]
        chosen = forest.chosen(first.positions)
        slots = np.append(forest.slots(chosen), -1)[forest.ranks(chosen)[nodes]]
        slots = np.where(sampled, forest.counts(chosen)[forest.owners[nodes]] - 1 if first.reply else -1, slots)
        if len(where := np.flatnonzero(slots >= 0)):
            runs = np.flatnonzero(((slots == 0) | sampled)[where])
            deltas = _deltas(edits, torch.from_numpy(forest.items[nodes[where]]), torch.from_numpy(slots[where]), runs)
            # The residual stream has already branched off here, so only a change in place reaches both uses.
            visits.append((first.site, partial(_edit, deltas, len(arms), where, first.site in sites.middles)))
    return visits


def _deltas(edits: Sequence[Edit], items: Tensor, slots: Tensor, runs: np.ndarray) -> Callable[[Tensor], Tensor]:
    """What is added to the chosen tokens `[arm, token, d]`. `runs` are the tokens at which a sequence begins."""
    vectors = [edit.vector for edit in edits if isinstance(edit, Add) and edit.vector.ndim == 1]
    if len(vectors) == len(edits) > 1 and isinstance(edits[0], Add):
        stacked, arms = replace(edits[0], vector=np.stack(vectors)), torch.arange(len(edits))
        return lambda seen: displacement(stacked, seen, arms, slots)

    def one(edit: Edit, seen: Tensor) -> Tensor:
        if isinstance(edit, Clamp) and isinstance(edit.read, Latents) and edit.read.sae.couples_positions:
            own = [slice(start, stop) for start, stop in zip(runs, [*runs[1:], None], strict=True)]
            return torch.cat([displacement(edit, seen[None, at], items[at][:1], slots[None, at])[0] for at in own])
        return displacement(edit, seen[:, None], items, slots[:, None]).expand(len(seen), 1, -1)[:, 0]

    return lambda seen: torch.stack([one(edit, own) for edit, own in zip(edits, seen, strict=True)])


def _edit(
    deltas: Callable[[Tensor], Tensor], arms: int, where: np.ndarray, in_place: bool, seen: Tensor, target: Tensor
) -> Tensor:
    changed = target if in_place else target.clone(memory_format=torch.contiguous_format)
    tokens, index = changed.view(arms, -1, changed.shape[-1]), sent(where, target.device)
    before = tokens[:, index]
    after = before.float() + deltas(before if seen is target else seen.reshape(tokens.shape)[:, index])
    # A norm layer turns a vector whose square overflows into zeros, which would earn an ordinary score.
    overflows = after.detach().square().sum(-1, keepdim=True).isinf()
    tokens[:, index] = after.masked_fill(overflows, torch.nan).to(target.dtype)
    return changed


class Recorder:
    """Collects activations as `[arm, chosen token, d]`, over one forward pass or several."""

    def __init__(self, sites: Sites, forest: Forest, watched: Sequence[Activations], arms: int) -> None:
        self.sites, self.forest, self.watched, self.arms = sites, forest, watched, arms
        self.kept: dict[int, Tensor] = {}

    def visits(self, nodes: np.ndarray) -> list[Visit]:
        visits: list[Visit] = [(one.site, partial(self._keep, index, nodes)) for index, one in enumerate(self.watched)]
        if not len(self.forest.reads):
            visits.append((max((one.site for one in self.watched), key=lambda site: self.sites[site].order), stop))
        return visits

    def results(self) -> list[Tensor]:
        return [self.kept[index] for index in range(len(self.watched))]

    def _keep(self, index: int, nodes: np.ndarray, seen: Tensor, _: Tensor) -> None:
        chosen = self.forest.chosen(self.watched[index].positions)
        ranks, tokens = self.forest.ranks(chosen)[nodes], seen.reshape(self.arms, len(nodes), -1)
        if index not in self.kept:
            self.kept[index] = tokens.new_empty((self.arms, len(chosen), tokens.shape[-1]), dtype=torch.float32)
        self.kept[index][:, ranks[ranks >= 0]] = tokens[:, np.flatnonzero(ranks >= 0)].float()


def stop(*_: Tensor) -> None:
    raise Stop
