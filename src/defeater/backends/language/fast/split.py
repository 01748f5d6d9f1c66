"""The fast path: the forward pass, split at the edit.

An edit cannot change earlier layers, nor earlier tokens in any layer. So for each item, once:

1. all its tokens run up to the edited layer;
2. the tokens before the edit run through the remaining layers, leaving their keys and values.

Then for each arm, only the tokens from the edit on run through the remaining layers. In the last layer they give only
keys and values, and the tokens that are read finish the pass alone.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from defeater.backends.interface import Activations, Arm
from defeater.backends.language.fast.attention import Attention, Segment, Segments
from defeater.backends.language.fast.rows import ENDLESS, Rows, Tags, rows_of
from defeater.backends.language.fast.stack import Stack
from defeater.backends.language.forest import Forest
from defeater.backends.language.path import Chooser, Outputs
from defeater.backends.language.sites import Sites
from defeater.backends.language.visits import Recorder, Visit, editing, shape, stop
from defeater.backends.runtime.devices import sent
from defeater.backends.runtime.hooks import Stop

Context = dict[int, list[Segment]]  # by layer

_NEARLY_ALL = 0.95


class SplitPath:
    def __init__(self, sites: Sites, device: torch.device) -> None:
        self.head = Stack(sites, device)

    def prepare(
        self, forest: Forest, arms: Sequence[Arm], watched: Sequence[Activations] = (), sampling: bool = False
    ) -> "Shared":
        return Shared(self.head, forest, arms, watched, sampling)


@dataclass(frozen=True)
class Cut:
    """Where arms of one shape part from the unsteered pass."""

    stage: int
    first: np.ndarray  # by tree: its first node that is edited or read
    nodes: np.ndarray  # those from there on


class Shared:
    def __init__(
        self, stack: Stack, forest: Forest, arms: Sequence[Arm], watched: Sequence[Activations], sampling: bool
    ) -> None:
        self.stack, self.forest, self.watched, self.sampling = stack, forest, watched, sampling
        self.cuts: dict[Hashable, Cut] = {
            key: self._cut(arm) for key, arm in {shape(arm): arm for arm in arms if arm.edits}.items()
        }
        # The unsteered arm follows an edited one's route, so that a zero edit differs from it by no rounding.
        self.cuts[()] = next(iter(self.cuts.values()), Cut(-1, forest.starts[:-1], forest.nodes))
        stages = [cut.stage for cut in self.cuts.values()]
        reached = [stack.depth] if len(forest.reads) else [stack.stage(one.site) + 1 for one in watched]
        self.layers = range(0 if sampling else max(min(stages), 0), min(max(reached), stack.depth))
        self.hidden: dict[int, Tensor] = {}
        self.keys: dict[int, Segment] = {}
        self._share(sorted(set(stages) - {-1}), max(stages))

    def cost(self, arm: Arm) -> int:
        return len(self.cuts[shape(arm)].nodes)

    def run(self, arms: Sequence[Arm]) -> Outputs:
        recorder = Recorder(self.stack.sites, self.forest, self.watched, len(arms))
        states, _ = self._edited(arms, recorder)
        return Outputs(states, recorder.results())

    def sample(self, arms: Sequence[Arm], copies: int, steps: int, choose: Chooser) -> None:
        stack, forest, items = self.stack, self.forest, len(self.forest.trees)
        states, context = self._edited(arms, Recorder(stack.sites, forest, (), len(arms)))
        assert states is not None
        tokens = choose(torch.cat(list(stack.tiles(states)), -1)[:, :, None].float(), 0)

        later = np.arange(steps) + np.zeros((items, 1), int)
        tags = Tags(later + len(forest.nodes), np.full_like(later, ENDLESS), later + forest.lengths[:, None])
        lengths = sent(forest.lengths.repeat(copies), stack.device)[None]
        visits = editing(stack.sites, forest, arms, forest.reads.repeat(copies), sampled=True)
        grown: dict[int, list[Tensor]] = {}
        logits = states.new_empty((len(arms), items, copies, stack.sites.vocabulary), dtype=torch.float32)

        def extended(step: int, so_far: Tags, layer: int, own: Segment) -> list[Segment]:
            if step == 0:
                grown[layer] = [new.new_empty((*new.shape[:2], steps - 1, new.shape[3])) for new in own[:2]]
            keys, values = grown[layer]
            keys[:, :, step], values[:, :, step] = own.keys[:, :, 0], own.values[:, :, 0]
            return [*context[layer], Segment(keys[:, :, : step + 1], values[:, :, : step + 1], so_far)]

        for step in range(steps - 1):
            if tokens is None:
                return
            mixing = Attention(Rows(tags[step : step + 1], tokens.numel()), partial(extended, step, tags[: step + 1]))
            states = stack.run(tokens.reshape(len(arms), -1).to(stack.device), lengths + step, mixing, visits)
            assert states is not None
            start = 0
            for tile in stack.tiles(states.view(len(arms), items, copies, -1)):
                logits[..., start : start + tile.shape[-1]] = tile
                start += tile.shape[-1]
            tokens = choose(logits, step + 1)

    def _cut(self, arm: Arm) -> Cut:
        forest, places = self.forest, [*arm.edits, *self.watched]
        touched = np.concatenate([forest.reads, *(forest.chosen(place.positions) for place in places)])
        first = forest.starts[1:] - 1
        np.minimum.at(first, forest.owners[touched], touched)
        stage = min(self.stack.stage(place.site) for place in places)
        return Cut(stage, first, np.flatnonzero(forest.nodes >= first[forest.owners]))

    @torch.inference_mode()  # a GPU runs these few tokens as fast as Python can ask, and this asks faster
    def _share(self, stages: Sequence[int], deepest: int) -> None:
        stack, forest = self.stack, self.forest

        def kept(layer: int, own: Segment) -> list[Segment]:
            if layer in self.layers:
                self.keys[layer] = own.compact()
            if layer == self.layers.stop - 1 >= deepest:
                raise Stop
            return [own]

        first = np.max([cut.first for cut in self.cuts.values()], 0)
        prefix = np.flatnonzero(forest.nodes < np.maximum(first, forest.starts[:-1] + 1)[forest.owners])
        needed = (first > forest.starts[:-1]).any() and max(deepest, 0) < self.layers.stop
        if stages:
            visits: list[Visit] = [(stack.boundaries[at], partial(_keep, self.hidden, at)) for at in stages]
            # Taking a few tokens too many through the later layers costs less than starting another pass.
            if needed and len(prefix) > _NEARLY_ALL * len(forest.nodes):
                self._pass(forest.nodes, 1, kept, visits)
                return
            self._pass(forest.nodes, 1, kept, [*visits, (stack.boundaries[deepest], stop)])
        if needed:
            self._pass(prefix, 1, kept, [], deepest, _at(self.hidden[deepest], prefix) if stages else None)

    def _context(self, cut: Cut) -> Context:
        """The unsteered keys and values that an arm sees: the prefix, and below the edit the whole prompt."""
        longest, hidden = int((cut.first - self.forest.starts[:-1]).max()), {}
        context: Context = {layer: [] for layer in self.layers}
        for layer, (keys, values, tags) in self.keys.items():
            if layer < cut.stage:
                context[layer] = [Segment(keys, values, tags)]
            elif longest:
                if tags not in hidden:
                    ends = tags.ends * (tags.nodes < cut.first[:, None])
                    hidden[tags] = Tags(tags.nodes, ends, tags.positions)[:longest]
                context[layer] = [Segment(keys[:, :, :longest], values[:, :, :longest], hidden[tags])]
        return context

    def _edited(self, arms: Sequence[Arm], recorder: Recorder) -> tuple[Tensor | None, Context]:
        stack, forest, cut = self.stack, self.forest, self.cuts[shape(arms[0])]
        context, last = self._context(cut), stack.depth - 1
        visits = editing(stack.sites, forest, arms, cut.nodes) + recorder.visits(cut.nodes)
        reads = forest.ranks(cut.nodes)[forest.reads]
        entry = stack.sites[stack.boundaries[last]].order
        thins = 0 < len(reads) < 0.7 * len(cut.nodes) and all(stack.sites[site].order <= entry for site, _ in visits)

        def joined(layer: int, own: Segment) -> list[Segment]:
            if not (self.sampling or (thins and layer == last)):
                return [*context.get(layer, ()), own]
            context[layer].append(own.compact())
            if thins and layer == last:
                raise Stop
            return context[layer]

        entering: dict[int, Tensor] = {}
        if thins:
            visits.append((stack.boundaries[last], partial(_keep, entering, last)))
        hidden = None if cut.stage < 0 else _at(self.hidden[cut.stage], cut.nodes).repeat(len(arms), 1, 1)
        states = self._pass(cut.nodes, len(arms), joined, visits, cut.stage, hidden)
        if thins:
            hidden = _at(entering[last], reads)
            return self._pass(forest.reads, len(arms), lambda layer, _: context[layer], [], last, hidden), context
        return None if states is None else _at(states, reads), context

    def _pass(
        self,
        nodes: np.ndarray,
        arms: int,
        segments: Segments,
        visits: Sequence[Visit],
        start: int = -1,
        hidden: Tensor | None = None,
    ) -> Tensor | None:
        forest, device = self.forest, self.stack.device
        ids, positions = (sent(one[nodes], device)[None] for one in (forest.ids, forest.positions))
        mixing = Attention(rows_of(forest, nodes, arms, device, self.sampling), segments)
        return self.stack.run(ids.expand(arms, -1), positions, mixing, visits, start, hidden)


def _keep(store: dict[int, Tensor], boundary: int, seen: Tensor, _: Tensor) -> None:
    store[boundary] = seen


def _at(states: Tensor, tokens: np.ndarray) -> Tensor:
    return states.index_select(1, sent(tokens, states.device))
