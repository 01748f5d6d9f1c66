"""From one forward pass to every readout that needs no sampling."""

from collections.abc import Iterator, Sequence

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
        self.readouts, self.extra = readouts, len(extra)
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
        self.cells = torch.cat([at * one.count + one.outputs for at, one in enumerate(self.questions)])
        self.weights = torch.cat([questions.weights for questions in self.questions])
        self.damaged = {
            damage: forest.joined([damaged(damage, tree.prompt) for tree in forest.trees]) for damage in reading.damages
        }
        normalised = [end + questions.normalised for end, questions in ends]
        self.whole = row[np.unique(np.concatenate([*normalised, *self.damaged.values()]))]

        self.unsteered: list[Tensor] = []
        if reading.compares:
            states = prepared.run([UNSTEERED]).states
            assert states is not None
            normaliser = self._normalise(states)[0]
            self.unsteered = [(tile - normaliser[..., None].float()).exp_() for tile in self._tiles(states)]
            self.baseline = torch.sub(*self._normalise(states))

    def read(self, outputs: Outputs) -> list[Tensor]:
        """One tensor on the CPU for each readout, starting `[arm, item]`."""
        reading, forest, states = self.reading, self.forest, outputs.states
        items, results = len(forest.trees), []
        if states is not None:
            arms = len(states)
            normaliser = torch.zeros(arms, len(forest.reads), dtype=torch.float64)
            divergence = torch.zeros_like(normaliser)
            if len(self.whole):
                own, expected = self._normalise(states)
                normaliser[:, self.whole] = own.cpu()
                if reading.compares:
                    divergence[:, self.whole] = (own - expected - self.baseline).clamp(min=0).cpu()
            terms = (self._logits(states, self.rows, self.tokens) - normaliser[:, self.rows]) * self.weights
            sums = terms.new_zeros(arms, items * self.questions[0].count).index_add(1, self.cells, terms)
            answered = sums.view(arms, items, self.questions[0].count).split([*reading.widths, reading.extra], -1)
        activations = iter(outputs.activations)
        for index, readout in enumerate(reading.readouts):
            if isinstance(readout, Activations):
                results.append(next(activations).unflatten(1, (items, -1)).cpu())
            elif isinstance(readout, Damage) and states is not None:
                nodes = self.damaged[readout]
                rows = forest.ranks(forest.reads)[nodes]
                if readout.measure == "kl":
                    levels = divergence[:, rows]
                else:
                    levels = normaliser[:, rows] - self._logits(states, rows, forest.ids[nodes + 1])
                totals = levels.new_zeros(arms, items).index_add(1, torch.from_numpy(forest.owners[nodes]), levels)
                results.append(totals / torch.from_numpy(forest.counts(nodes)))
            else:
                results.append(answered[index] if isinstance(readout, LogProbs) else answered[index][..., 0])
        if reading.extra:
            results.append(answered[-1])
        return [result.where(result.isfinite(), torch.nan) for result in results]

    def _tiles(self, states: Tensor) -> Iterator[Tensor]:
        return self.head.tiles(states if len(self.whole) == states.shape[1] else states[:, self.whole])

    def _normalise(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the softmax's denominator, and the mean logit under the unsteered distribution."""
        parts, expected = [], states.new_zeros((), dtype=torch.float64)
        for index, tile in enumerate(self._tiles(states)):
            parts.append(tile.logsumexp(-1))
            if self.unsteered:
                expected = expected + (tile * self.unsteered[index]).sum(-1).double()
        return torch.stack(parts).double().logsumexp(0), expected

    def _logits(self, states: Tensor, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        if not len(rows):
            return torch.zeros(len(states), 0, dtype=torch.float64)
        (some, row), (columns, column) = (np.unique(each, return_inverse=True) for each in (rows, tokens))
        return self.head.columns(states[:, some], torch.from_numpy(columns))[:, row, column].cpu().double()
