"""From one forward pass to every readout that needs no sampling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import UNSTEERED, Activations, Damage, LogProbs, Readout
from defeater.backends.language.forest import Forest, Tree
from defeater.backends.language.path import Head, Outputs, Prepared
from defeater.backends.language.prompts import Prompt, Prompter
from defeater.backends.language.questions import Questions, Sum, answers_of, encoded
from defeater.errors import InputError


class Reading:
    """What a call reads from each of its items. Building it refuses whatever could not be read."""

    def __init__(
        self, prompter: Prompter, prompts: Sequence[Prompt], readouts: Sequence[Readout], extra: Sequence[Sum] = ()
    ) -> None:
        """`extra` sums of tokens are read too, and come back as one more result."""
        self.prompts, self.readouts, self.extra = prompts, readouts, len(extra)
        self.watched = [readout for readout in readouts if isinstance(readout, Activations)]
        self.damages = [readout for readout in readouts if isinstance(readout, Damage)]
        self.compares = any(damage.measure == "kl" for damage in self.damages)
        self.widths = [len(answers_of(readout, prompts[0].item)) for readout in readouts]
        self.questions: list[Questions] = []
        self.trees: list[Tree] = []
        known: dict[object, Questions] = {}
        for index, prompt in enumerate(prompts):
            if (own := (prompt.item.target, prompt.item.contrast)) not in known:
                known[own] = Questions([*encoded(prompter, readouts, prompt.item), *extra])
            questions = known[own]
            if questions.count != sum(self.widths) + self.extra:
                raise prompt.refusal("has another number of answers than the first item", "Give each item as many.")
            for watched in self.watched:
                if len(prompt.chosen(watched.positions)) != len(prompts[0].chosen(watched.positions)):
                    raise prompt.refusal(
                        "has another number of chosen positions than the first item",
                        "Choose positions that give every item as many, such as the last token of a span.",
                    )
            prompter.fit(prompt, questions.longest)
            reads = {len(prompt.ids) - 1 + branch for branch in range(questions.branches)}
            reads.update(*(damaged(damage, prompt) for damage in self.damages))
            self.questions.append(questions)
            self.trees.append(Tree(prompt, index, questions.twigs, sorted(reads)))

    def cost(self, tree: Tree) -> int:
        """In tokens. A divergence keeps the unsteered distribution of each node that it reads."""
        return len(tree) + (2 * len(tree.reads) if self.compares else 0)


def damaged(damage: Damage, prompt: Prompt) -> list[int]:
    """The positions over which a damage is averaged."""
    last = len(prompt.ids) - 1
    if damage.measure == "kl":
        return sorted({*prompt.matching(damage.positions), last})
    if damage.measure != "loss":
        raise InputError(f"{damage.measure!r} measures damage to a picture", 'For text, choose "kl" or "loss".')
    if not last:
        raise prompt.refusal("is one token long, so it has no loss", "Lengthen it.")
    return list(range(last))


class Reader:
    """Reads a forest's outputs. Rows are ranks among the forest's read nodes."""

    def __init__(self, reading: Reading, forest: Forest, head: Head, prepared: Prepared) -> None:
        self.reading, self.forest, self.head = reading, forest, head
        row = forest.ranks(forest.reads)
        self.questions = [reading.questions[tree.index] for tree in forest.trees]
        ends = list(zip(forest.starts[:-1] + forest.lengths - 1, self.questions, strict=True))
        self.rows = row[np.concatenate([end + questions.after for end, questions in ends])]
        self.tokens = np.concatenate([questions.tokens for questions in self.questions])
        self.cells = np.concatenate([at * one.count + one.outputs for at, one in enumerate(self.questions)])
        self.weights = np.concatenate([questions.weights for questions in self.questions])
        self.damaged = {
            damage: forest.joined([damaged(damage, tree.prompt) for tree in forest.trees]) for damage in reading.damages
        }
        normalised = [end + questions.normalised for end, questions in ends]
        self.whole = row[np.unique(np.concatenate([*normalised, *self.damaged.values()]))]

        # A divergence needs the unsteered distribution, which the first call of `read` therefore leaves behind.
        self._unsteered: list[Tensor] = []
        self.at_rest = self.read(prepared.run([UNSTEERED])) if reading.compares else None

    def read(self, outputs: Outputs) -> list[Tensor]:
        """One tensor on the CPU for each readout, starting `[arm, item]`."""
        reading, items = self.reading, len(self.forest.trees)
        answered, levels = ((), {}) if outputs.states is None else self._numbers(outputs.states)
        activations, results = iter(outputs.activations), []
        for index, readout in enumerate(reading.readouts):
            if isinstance(readout, Activations):
                results.append(_finite(next(activations).unflatten(1, (items, -1))))
            elif isinstance(readout, Damage):
                results.append(levels[readout])
            else:
                results.append(answered[index] if isinstance(readout, LogProbs) else answered[index][..., 0])
        return [*results, answered[-1]] if reading.extra else results

    def _numbers(self, states: Tensor) -> tuple[Sequence[Tensor], dict[Damage, Tensor]]:
        """The sums over answers, by readout, and the level of each damage."""
        reading, forest = self.reading, self.forest
        arms, items, count = len(states), len(forest.trees), self.questions[0].count
        normaliser = states.new_zeros((arms, len(forest.reads)), dtype=torch.float64)
        divergence = torch.zeros_like(normaliser)
        if len(self.whole):
            whole = states if len(self.whole) == states.shape[1] else states[:, self.whole]
            normaliser[:, self.whole], divergence[:, self.whole] = self._over_vocabulary(whole).to(states.device)

        def log_probabilities(rows: np.ndarray, tokens: np.ndarray) -> Tensor:
            if not len(rows):
                return normaliser[:, :0]
            (some, row), (columns, column) = (np.unique(each, return_inverse=True) for each in (rows, tokens))
            logits = self.head.columns(states[:, some], torch.from_numpy(columns))
            return logits[:, row, column].to(states.device) - normaliser[:, rows]

        def summed(terms: Tensor, weights: np.ndarray, cells: np.ndarray, size: int) -> Tensor:
            weight, cell = (torch.from_numpy(each).to(terms.device) for each in (weights, cells))
            return _finite(terms.new_zeros(arms, size).index_add(1, cell, terms * weight))

        levels = {}
        for damage, nodes in self.damaged.items():
            rows, owners = forest.ranks(forest.reads)[nodes], forest.owners[nodes]
            terms = divergence[:, rows] if damage.measure == "kl" else -log_probabilities(rows, forest.ids[nodes + 1])
            levels[damage] = summed(terms, 1 / forest.counts(nodes)[owners], owners, items)
        sums = summed(log_probabilities(self.rows, self.tokens), self.weights, self.cells, items * count)
        return sums.view(arms, items, count).split([*reading.widths, reading.extra], -1), levels

    def _over_vocabulary(self, states: Tensor) -> Tensor:
        """The log of the softmax's denominator, and the divergence from the unsteered arm, stacked."""
        first = self.reading.compares and not self._unsteered
        tiles = list(self.head.tiles(states)) if first else self.head.tiles(states)
        parts, expected = [], []
        for index, tile in enumerate(tiles):
            parts.append(self.head.log_total(tile))
            if self._unsteered:
                expected.append((tile * self._unsteered[index]).sum(-1))
        normaliser = torch.stack(parts).double().logsumexp(0)
        if not self.reading.compares:
            return torch.stack([normaliser, torch.zeros_like(normaliser)])
        if first:
            self._unsteered = [(tile - normaliser[..., None].float()).exp_() for tile in tiles]
            expected = [(tile * chances).sum(-1) for tile, chances in zip(tiles, self._unsteered, strict=True)]
        cross_entropy = normaliser - torch.stack(expected).double().sum(0)
        if first:
            self._entropy = cross_entropy
        return torch.stack([normaliser, (cross_entropy - self._entropy).clamp(min=0)])


def _finite(values: Tensor) -> Tensor:
    return values.where(values.isfinite(), torch.nan).cpu()
