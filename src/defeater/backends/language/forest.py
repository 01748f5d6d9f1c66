"""A batch of items as trees of tokens: a prompt is a trunk, and its answers branch from its end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from defeater.backends.language.prompts import Prompt
from defeater.study.positions import Positions


@dataclass(frozen=True)
class Twigs:
    """The answers' tokens that are fed back to the model, depth first. Shared beginnings appear once."""

    ids: Sequence[int] = ()
    depths: Sequence[int] = ()  # 1 for a token that follows the prompt
    sizes: Sequence[int] = ()  # of each token's subtree, itself included


@dataclass(frozen=True)
class Tree:
    prompt: Prompt
    index: int  # among the items of the call, by which an edit's arrays are laid out
    twigs: Twigs = Twigs()
    reads: Sequence[int] = ()  # the nodes whose next-token distribution is wanted, in order

    def __len__(self) -> int:
        return len(self.prompt.ids) + len(self.twigs.ids)


class Forest:
    """The trees' nodes laid end to end. A node sees those of its own tree for which `node' <= node < ends[node']`."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        sizes = [len(tree) for tree in trees]
        self.starts = np.cumsum([0, *sizes])
        self.owners = np.repeat(np.arange(len(trees)), sizes)
        self.items = np.array([tree.index for tree in trees])[self.owners]
        self.lengths = np.array([len(tree.prompt.ids) for tree in trees])
        self.ids = np.array([token for tree in trees for token in (*tree.prompt.ids, *tree.twigs.ids)])
        self.nodes = np.arange(len(self.ids))
        self.positions = self.nodes - self.starts[self.owners]
        self.ends = self.starts[self.owners + 1]
        twigs = np.flatnonzero(self.positions >= self.lengths[self.owners])
        self.positions[twigs] = self.lengths[self.owners[twigs]] - 1 + [d for tree in trees for d in tree.twigs.depths]
        self.ends[twigs] = twigs + [size for tree in trees for size in tree.twigs.sizes]
        self.reads = self.joined([tree.reads for tree in trees])
        self._chosen: dict[Positions, np.ndarray] = {}

    def chosen(self, positions: Positions) -> np.ndarray:
        """The nodes at these positions of every prompt, in order."""
        if positions not in self._chosen:
            self._chosen[positions] = self.joined([tree.prompt.matching(positions) for tree in self.trees])
        return self._chosen[positions]

    def ranks(self, nodes: np.ndarray) -> np.ndarray:
        """By node: its index among `nodes`, or -1."""
        ranks = np.full(len(self.nodes), -1)
        ranks[nodes] = np.arange(len(nodes))
        return ranks

    def counts(self, nodes: np.ndarray) -> np.ndarray:
        """By tree: how many of `nodes` it holds."""
        return np.bincount(self.owners[nodes], minlength=len(self.trees))

    def slots(self, nodes: np.ndarray) -> np.ndarray:
        """For each of the ordered `nodes`, its rank among those of its own tree."""
        owners = self.owners[nodes]
        return np.arange(len(nodes)) - np.searchsorted(owners, owners)

    def joined(self, by_tree: Sequence[Sequence[int]]) -> np.ndarray:
        return np.concatenate([start + np.array(own, int) for start, own in zip(self.starts, by_tree, strict=False)])
