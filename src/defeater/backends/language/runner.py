"""Cutting a job into batches, on either path. Memory is bounded by the batch, never by the number of arms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import UNSTEERED, Activations, Arm
from defeater.backends.language.forest import Forest, Tree
from defeater.backends.language.path import Path
from defeater.backends.language.plain import PlainPath
from defeater.backends.language.prompts import Prompt
from defeater.backends.language.readings import Reader, Reading
from defeater.backends.language.sampler import Sampler
from defeater.backends.language.sites import Sites
from defeater.backends.language.visits import alike
from defeater.backends.runtime.batching import fitting, in_batches

T = TypeVar("T")

# Past these sizes a product runs no faster, and on a CPU its operands fall out of the cache.
_MOST_TOKENS = {"cpu": 1024, "cuda": 16_384}
_MOST_SAMPLES = {"cpu": 256, "cuda": 8192}
_MOST_PADDING = 3  # places in attention's rows for each token
_PROMPT_TOKENS = 32  # for each row that is decoded


@dataclass(frozen=True)
class Runner:
    path: Path
    sites: Sites
    device: torch.device

    def tokens(self) -> int:
        """How many tokens a batch may hold."""
        # With a quarter of a row of logits, since a token whose whole row is kept counts as several.
        return fitting(
            self.device, self._token_bytes() + self.sites.vocabulary, _MOST_TOKENS.get(self.device.type, 1024)
        )

    def read(self, reading: Reading, arms: Sequence[Arm]) -> list[np.ndarray]:
        """One array for each readout, starting `[arm, item]`."""
        trees, limit = sorted(reading.trees, key=len), self.tokens()
        results: list[np.ndarray] = []

        def items(forest: Forest) -> None:
            prepared = self.path.prepare(forest, arms, reading.watched)
            reader = Reader(reading, forest, self.path.head, prepared)

            def some(chosen: list[int]) -> None:
                batch = [arms[index] for index in chosen]
                known = None if batch[0].edits else reader.at_rest
                parts = [result.numpy() for result in known or reader.read(prepared.run(batch))]
                if not results:
                    results.extend(np.empty((len(arms), len(trees), *part.shape[2:]), part.dtype) for part in parts)
                for result, part in zip(results, parts, strict=True):
                    result[np.ix_(chosen, [tree.index for tree in forest.trees])] = part

            for group in alike(arms):
                _each(group, prepared.cost(arms[group[0]]), limit, some)

        list(_forests(trees, reading.cost, limit, items))
        return results

    def trace(self, prompts: Sequence[Prompt], watched: Sequence[Activations]) -> Iterator[tuple[Forest, list[Tensor]]]:
        """Batches in item order, with each site's activations as `[chosen node, d]`."""

        def items(forest: Forest) -> tuple[Forest, list[Tensor]]:
            outputs = self.path.prepare(forest, [UNSTEERED], watched).run([UNSTEERED])
            return forest, [activations[0] for activations in outputs.activations]

        return _forests([Tree(prompt, 0) for prompt in prompts], len, self.tokens(), items)

    def sample(
        self,
        prompts: Sequence[Prompt],
        arms: Sequence[Arm],
        seeds: Sequence[int],
        steps: int,
        sampler: Callable[[Sequence[Prompt], Sequence[int]], Sampler],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens `[arm, item, seed, step]`, and which of those texts met a non-finite logit."""
        tokens = np.empty((len(arms), len(prompts), len(seeds), steps), int)
        broken = np.empty(tokens.shape[:3], bool)
        longest = max(len(prompt.ids) for prompt in prompts)
        row_bytes = (longest + steps) * self._cache_bytes() + self._token_bytes() + 8 * self.sites.vocabulary
        rows = fitting(self.device, row_bytes, _MOST_SAMPLES.get(self.device.type, 256))
        # Decoding needs many rows to run well, so the prompts' pass is allowed more tokens than suits it best.
        limit = fitting(self.device, self._token_bytes(), rows * _PROMPT_TOKENS)
        row_cost = max(1, limit // rows)  # in tokens, so that one limit bounds both

        # The plain path takes prompts of one length, and runs each again for every seed.
        trees = sorted((Tree(one, at, reads=[len(one.ids) - 1]) for at, one in enumerate(prompts)), key=len)
        plain = isinstance(self.path, PlainPath)
        groups = [list(same) for _, same in groupby(trees, len)] if plain else [trees]

        def seeded(copies: list[int]) -> None:
            def cost(tree: Tree) -> int:
                return max(len(tree) * (len(copies) if plain else 1), len(copies) * row_cost)

            def items(forest: Forest) -> None:
                prepared = self.path.prepare(forest, arms, sampling=True)

                def some(chosen: list[int]) -> None:
                    choose = sampler([tree.prompt for tree in forest.trees], [seeds[copy] for copy in copies])
                    prepared.sample([arms[index] for index in chosen], len(copies), steps, choose)
                    cells = np.ix_(chosen, [tree.index for tree in forest.trees], copies)
                    tokens[cells], broken[cells] = choose.result()

                for group in alike(arms):
                    least = sum(map(cost, forest.trees)) if plain else len(forest.trees) * len(copies) * row_cost
                    _each(group, max(prepared.cost(arms[group[0]]), least), limit, some)

            for group in groups:
                list(_forests(group, cost, limit, items))

        _each(list(range(len(seeds))), 1, rows, seeded)
        return tokens, broken

    def _token_bytes(self) -> int:
        return 5 * self.sites.widest * self.sites.model.dtype.itemsize + self._cache_bytes()

    def _cache_bytes(self) -> int:
        """Of one token's keys and values, in all layers."""
        config = self.sites.model.config.get_text_config()
        shared = getattr(config, "num_key_value_heads", None)
        width = self.sites["hook_embed"].width * (shared / config.num_attention_heads if shared else 1)
        return int(2 * width * len(self.sites.blocks) * self.sites.model.dtype.itemsize)


def _each(things: list[T], cost: int, limit: int, work: Callable[[list[T]], None]) -> None:
    list(in_batches([cost] * len(things), limit, lambda part: work(things[part])))


def _forests(trees: list[Tree], cost: Callable[[Tree], int], limit: int, work: Callable[[Forest], T]) -> Iterator[T]:
    """`work` on consecutive trees. Attention pads rows to the longest, so a long tree is kept from many short ones."""

    def batch(part: slice) -> list[T]:
        runs: list[list[Tree]] = [[]]
        longest = total = 0
        for tree in trees[part]:
            longest, total = max(longest, len(tree)), total + len(tree)
            if (len(runs[-1]) + 1) * longest > _MOST_PADDING * total:
                runs.append([])
                longest = total = len(tree)
            runs[-1].append(tree)
        return [work(Forest(run)) for run in runs]

    return chain.from_iterable(in_batches([cost(tree) for tree in trees], limit, batch))
