"""Readouts of answers as weighted sums of single tokens' log-probabilities."""

from collections.abc import Iterator, Sequence

import numpy as np

from defeater.backends.interface import LogProbs, Readout, Score
from defeater.backends.language.forest import Twigs
from defeater.backends.language.prompts import Prompter
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast

Tokens = tuple[int, ...]
Sum = list[tuple[Tokens, float]]  # answers, each with its weight


def answers_of(readout: Readout, item: Item) -> list[list[tuple[str, float]]]:
    """For each number that the readout gives, its answers and their weights. Empty if it reads no answers."""
    if isinstance(readout, LogProbs):
        answers = (*item.target, *item.contrast) if readout.answers is None else readout.answers
        if not answers:
            raise InputError(f"item {item.id!r} has no answers to score", "Give at least one answer.")
        return [[(answer, 1.0)] for answer in answers]
    if not (isinstance(readout, Score) and isinstance(readout.metric, Contrast)):
        return []
    target, contrast = item.target or readout.metric.target, item.contrast or readout.metric.contrast
    if not target:
        raise InputError(
            f"item {item.id!r} has no target",
            "Give the metric a `target`, or the items a `target` column.",
            field="metric.target",
        )
    return [[(answer, 1 / len(target)) for answer in target] + [(answer, -1 / len(contrast)) for answer in contrast]]


def encoded(prompter: Prompter, readouts: Sequence[Readout], item: Item) -> Iterator[Sum]:
    for readout in readouts:
        for terms in answers_of(readout, item):
            yield [(prompter.answer(answer), weight) for answer, weight in terms]


class Questions:
    """What is asked after one prompt. Branch 0 is the prompt's last token, and branch n is twig n - 1."""

    def __init__(self, sums: Sequence[Sum]) -> None:
        answers = {answer for terms in sums for answer, _ in terms}
        prefixes = sorted({answer[:length] for answer in answers for length in range(len(answer))})
        branch = {prefix: index for index, prefix in enumerate(prefixes)}
        sizes = [1] * len(prefixes)
        for prefix in reversed(prefixes[1:]):
            sizes[branch[prefix[:-1]]] += sizes[branch[prefix]]
        self.twigs = Twigs([prefix[-1] for prefix in prefixes[1:]], [len(prefix) for prefix in prefixes[1:]], sizes[1:])
        self.count, self.branches = len(sums), len(prefixes)
        self.longest = max(map(len, answers), default=0)

        # One pick for each token of each answer: the branch that it follows, the token, its sum, and its weight there.
        picks = [
            (branch[answer[:at]], token, output, weight)
            for output, terms in enumerate(sums)
            for answer, weight in terms
            for at, token in enumerate(answer)
        ]
        columns = np.array(picks, float).reshape(-1, 4).T
        (self.after, self.tokens, self.outputs), self.weights = columns[:3].astype(int), columns[3]
        # Where targets and contrasts follow the same tokens with equal weight, the softmax's normaliser cancels.
        net = np.zeros((self.branches, self.count))
        np.add.at(net, (self.after, self.outputs), self.weights)
        self.normalised = np.flatnonzero((np.abs(net) > 1e-12).any(1))
