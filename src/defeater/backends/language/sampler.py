"""Choosing tokens with noise that belongs to the item and seed, whatever the arm, batch or device.

A token wins an exponential race (the Gumbel-max rule). Unlike inverting the cumulative distribution, a race does not
turn on the last digits of the logits, and two arms keep the same text until the edit really changes the winner. It is
run in two rounds, among blocks of the vocabulary and then within the winning block, which gives the same distribution
from a few hundred random numbers instead of one a token.
"""

import hashlib
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from defeater.study.item import Item
from defeater.study.language import Sampling

_STEPS_DRAWN = 8


def stream(item: Item, seed: int) -> np.random.Generator:
    return np.random.default_rng([int.from_bytes(hashlib.sha256(repr((item.id, item.prompt)).encode()).digest()), seed])


class Sampler:
    """A `Chooser` that remembers its tokens. `streams` are by item, then copy."""

    def __init__(
        self,
        settings: Sampling,
        streams: Sequence[Sequence[np.random.Generator]],
        endings: Collection[int],
        banned: Collection[int],
    ) -> None:
        self.settings, self.streams = settings, streams
        self.endings, self.banned = (torch.tensor(sorted(ids), dtype=torch.long) for ids in (endings, banned))
        self.chosen: list[Tensor] = []

    def __call__(self, logits: Tensor, step: int) -> Tensor | None:
        shape = (*logits.shape[:2], len(self.streams[0]))
        if step == 0:
            self.endings, self.banned = self.endings.to(logits.device), self.banned.to(logits.device)
            self.ended, self.broken = torch.zeros((2, *shape), dtype=torch.bool, device=logits.device)
        if len(self.banned):
            logits.index_fill_(-1, self.banned, -torch.inf)
        peak = logits.amax(-1, keepdim=True)
        self.broken |= ~peak[..., 0].isfinite() & ~self.ended
        if self.settings.temperature:
            tokens = self._race(self._weights(logits.sub_(peak)), step).clamp_(max=logits.shape[-1] - 1)
        else:
            tokens = logits.argmax(-1).expand(shape)
        self.ended |= torch.isin(tokens, self.endings) | self.broken
        self.chosen.append(tokens.masked_fill(self.ended, -1))
        # Asking makes the host wait for the device, so it is done now and then.
        done = step + 1 == self.settings.tokens or (step % 4 == 3 and bool(self.ended.all()))
        return None if done else tokens

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens `[arm, item, copy, step]`, -1 from the end of the text on, and which met a non-finite logit."""
        tokens = np.full((*self.ended.shape, self.settings.tokens), -1)
        tokens[..., : len(self.chosen)] = torch.stack(self.chosen, -1).cpu().numpy()
        return tokens, self.broken.cpu().numpy()

    def _weights(self, logits: Tensor) -> Tensor:
        settings = self.settings
        weights = (logits if settings.temperature == 1 else logits.div_(settings.temperature)).exp_()
        if settings.top_k and settings.top_k < weights.shape[-1]:
            weights.masked_fill_(weights < weights.topk(settings.top_k).values[..., -1:], 0)
        if settings.top_p < 1:
            ranked = weights.sort(descending=True).values
            mass = ranked.cumsum(-1)
            last = (mass < settings.top_p * mass[..., -1:]).sum(-1, keepdim=True)
            weights.masked_fill_(weights < ranked.gather(-1, last), 0)
        return weights

    def _race(self, weights: Tensor, step: int) -> Tensor:
        size = weights.shape[-1]
        side = math.isqrt(size) + 1
        if step % _STEPS_DRAWN == 0:
            shape = (_STEPS_DRAWN, 2, side)
            drawn = np.array([[own.standard_exponential(shape, np.float32) for own in item] for item in self.streams])
            self.times = torch.from_numpy(drawn).to(weights.device).clamp_(min=1e-30)
        among, within = self.times[:, :, step % _STEPS_DRAWN].unbind(-2)
        full = size - size % side
        blocks = [weights[..., :full].unflatten(-1, (-1, side)).sum(-1), weights[..., full:].sum(-1, keepdim=True)]
        mass = torch.cat(blocks, -1)
        members = (mass / among[..., : mass.shape[-1]]).argmax(-1, keepdim=True) * side
        members = members + torch.arange(side, device=weights.device)
        own = weights.expand(*members.shape[:-1], size).gather(-1, members.clamp(max=size - 1)) * (members < size)
        return members.gather(-1, (own / within).argmax(-1, keepdim=True))[..., 0]
