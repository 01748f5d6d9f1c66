"""Training several SAEs on one stream of activations, in a way that a kill cannot change."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from defeater.errors import InputError, blaming
from defeater.record.files import write
from defeater.sae import outliers
from defeater.sae.formats.stored import read_state
from defeater.sae.learner import Learner
from defeater.study.sae import Recipe

SECONDS_BETWEEN_CHECKPOINTS = 30.0
_SAMPLE = 8192


@dataclass(frozen=True)
class Fill:
    """One site's buffer. Batches are drawn from `pool`, which lists a row as often as it should count."""

    activations: Tensor  # [position, d]
    pool: Tensor

    @classmethod
    def of(cls, activations: Tensor, weights: Tensor, has_outliers: bool) -> "Fill":
        """Rows count `weights` times, and outliers not at all."""
        weights = weights.to(activations.device)
        sizes = outliers.norms(activations)[weights > 0]
        if not len(sizes):
            raise InputError("no positions are left to train on", "Give more text, apart from the held-out items.")
        if not sizes.isfinite().all():
            raise InputError("the model's activations are not finite", "Run the model in float32 or bfloat16.")
        if has_outliers:
            weights = weights * outliers.ordinary(activations, float(sizes.median()))
        return cls(activations, torch.repeat_interleave(weights))

    def sample(self) -> Tensor:
        sample = self.activations[self.pool[:: max(1, len(self.pool) // _SAMPLE)]]
        if (sample == sample[0]).all():
            raise InputError("the activations are the same at every position", "Choose another site, or other text.")
        return sample


@dataclass(frozen=True)
class Member:
    site: int  # which of each round of fills is its own
    recipe: Recipe
    checkpoint: Path


def train(
    members: Sequence[Member],
    fills: Callable[[int], Iterator[list[Fill]]],
    advance: Callable[[float], None],
) -> list[Learner]:
    """Train each member as if it were alone. `fills(n)` yields a buffer for each site, from the nth round on."""
    learners = {index: _resume(member) for index, member in enumerate(members) if member.checkpoint.is_file()}
    advance(sum(learner.steps_done for learner in learners.values()))
    rounds = members[0].recipe.fills
    first = min(_round(learners[index]) if index in learners else 0 for index in range(len(members)))
    stream, saver = fills(first), _Saver(members, learners)
    for number in range(first, rounds):
        buffers = next(stream)
        for index, member in enumerate(members):
            fill = buffers[member.site]
            if index not in learners:
                learners[index] = Learner.start(member.recipe, fill.sample())
            learners[index].move(fill.activations.device)
            for rows in _batches(learners[index], fill.pool, number):
                learners[index].step(fill.activations[rows])
                advance(1)
                saver.save_if_due()
        # Or two rounds would be in memory while the next is read.
        del buffers, fill
    return [learners[index] for index in range(len(members))]


def _first_step(recipe: Recipe, number: int) -> int:
    return -(-number * recipe.steps // recipe.fills)


def _round(learner: Learner) -> int:
    return learner.steps_done * learner.recipe.fills // learner.recipe.steps


def _batches(learner: Learner, pool: Tensor, number: int) -> Iterator[Tensor]:
    """The rows of this round's remaining steps: shuffles of the pool, end to end, that follow from the seed."""
    recipe = learner.recipe
    start, stop = _first_step(recipe, number), _first_step(recipe, number + 1)
    epoch, skip = divmod((learner.steps_done - start) * recipe.batch, len(pool))
    waiting = pool[:0]
    for _ in range(learner.steps_done, stop):
        while len(waiting) < recipe.batch:
            order = np.random.default_rng([recipe.seed, number, epoch]).permutation(len(pool))[skip:]
            waiting = torch.cat([waiting, pool[torch.from_numpy(order).to(pool.device)]])
            epoch, skip = epoch + 1, 0
        yield waiting[: recipe.batch]
        waiting = waiting[recipe.batch :]


def _resume(member: Member) -> Learner:
    with blaming(member.checkpoint):
        return Learner(member.recipe, {name: tensor.clone() for name, tensor in read_state(member.checkpoint).items()})


class _Saver:
    def __init__(self, members: Sequence[Member], learners: dict[int, Learner]) -> None:
        self._members, self._learners = members, learners
        self._saved = {index: learner.steps_done for index, learner in learners.items()}
        self._due = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    def save_if_due(self) -> None:
        if (started := time.monotonic()) < self._due:
            return
        for index, learner in self._learners.items():
            if self._saved.get(index) != learner.steps_done:
                write(self._members[index].checkpoint, save(learner.state()))
                self._saved[index] = learner.steps_done
        # Large states are saved less often, so that saving stays a twentieth of the time.
        ended = time.monotonic()
        self._due = ended + SECONDS_BETWEEN_CHECKPOINTS * max(1, 20 * (ended - started) / 30)
