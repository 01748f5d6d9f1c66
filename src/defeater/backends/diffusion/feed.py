"""What feeds an SAE's training on pictures: activations, one buffer at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice

import torch
from torch import Tensor

from defeater.backends.interface import Backend
from defeater.backends.runtime.buffers import gathered
from defeater.errors import InputError
from defeater.sae.family import Fill
from defeater.study.corpus import Diet
from defeater.study.item import Item

_PICTURES_AT_ONCE = 8
_MOST_PROMPTS = 100_000
_FIRST_NOISE_SEED = 2**32  # past any that a study can declare


class PictureFeed:
    """Pictures of the corpus's lines and the task prompts, in turn, each with noise that no study uses."""

    start_token = context = None

    def __init__(self, model: Backend, sites: Sequence[str], diet: Diet) -> None:
        lines = islice(diet.documents(), _MOST_PROMPTS)
        self._items = [*diet.task_items, *(Item(f"corpus-{number}", line) for number, line in enumerate(lines, 1))]
        if not self._items:
            raise InputError("an image model needs prompts to train an SAE on", "Give a `corpus` with a prompt a line.")
        self._model, self._recipe, self._sites, self._positions = model, diet.recipe, sites, diet.positions
        self._kept_back = list(self._draw(0))
        self._draw_size = sum(len(picture[0]) for picture in self._kept_back)

    def fills(self, first: int) -> Iterator[list[Fill]]:
        draws = max(1, self._recipe.tokens // self._recipe.fills // self._draw_size)
        for number in count(first):
            yield self._fill(range(1 + number * draws, 1 + (number + 1) * draws))

    def checking(self) -> list[Tensor]:
        return [torch.cat(site) for site in zip(*self._kept_back, strict=True)]

    def _fill(self, draws: range) -> list[Fill]:
        buffers = gathered(chain.from_iterable(map(self._draw, draws)), len(draws) * self._draw_size)
        return [Fill.of(rows, torch.ones(len(rows), dtype=torch.long), self._model.has_outliers) for rows in buffers]

    def _draw(self, number: int) -> Iterator[list[Tensor]]:
        prompts = min(len(self._items), _PICTURES_AT_ONCE)
        seeds = _PICTURES_AT_ONCE // prompts
        items = [self._items[(number * prompts + offset) % len(self._items)] for offset in range(prompts)]
        first = _FIRST_NOISE_SEED * (1 + self._recipe.data_seed % 2**30) + number * seeds
        for trace in self._model.trace(items, self._sites, self._positions, range(first, first + seeds)):
            yield trace.activations
