"""The reference: the model's whole forward pass under ordinary hooks. It suits every architecture.

Only sequences of one length share a batch, so there is no padding to get wrong.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from defeater.backends.interface import Activations, Arm
from defeater.backends.language.forest import Forest
from defeater.backends.language.path import Chooser, Head, Outputs
from defeater.backends.language.sites import Sites
from defeater.backends.language.visits import Recorder, editing
from defeater.backends.runtime.hooks import Stop, visiting


class Logits(Head):
    """The head of a path whose states are logits already."""

    def tiles(self, states: Tensor) -> Iterator[Tensor]:
        yield states

    def columns(self, states: Tensor, tokens: Tensor) -> Tensor:
        return states[..., tokens.to(states.device)]


class PlainPath:
    head = Logits()

    def __init__(self, sites: Sites, device: torch.device) -> None:
        self.model, self.sites, self.device = sites.model, sites, device
        self.trims_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self.model.generation_config = transformers.GenerationConfig()  # none of the repository's own settings

    def prepare(
        self, forest: Forest, arms: Sequence[Arm], watched: Sequence[Activations] = (), sampling: bool = False
    ) -> "Sequences":
        by_length: dict[int, list[np.ndarray]] = {}
        for leaf in np.flatnonzero(forest.ends == forest.nodes + 1):
            earlier = forest.nodes[forest.starts[forest.owners[leaf]] : leaf + 1]
            lineage = earlier[forest.ends[earlier] > leaf]
            by_length.setdefault(len(lineage), []).append(lineage)
        # Many answers repeat their prompt many times, so no batch may outgrow the forest by much.
        batches = [
            np.stack(same[start : start + step])
            for length, same in by_length.items()
            for step in [max(len(forest.nodes), 512) // length]
            for start in range(0, len(same), step)
        ]
        return Sequences(self, forest, watched, batches)


@dataclass(frozen=True)
class Sequences:
    path: PlainPath
    forest: Forest
    watched: Sequence[Activations]
    batches: list[np.ndarray]  # nodes, `[sequence, position]`

    def cost(self, arm: Arm) -> int:
        # A row of logits weighs about as much as several tokens' activations.
        return max(batch.size for batch in self.batches) + 4 * len(self.forest.reads)

    def run(self, arms: Sequence[Arm]) -> Outputs:
        path, forest = self.path, self.forest
        recorder, states = Recorder(path.sites, forest, self.watched, len(arms)), None
        for batch in self.batches:
            visits = editing(path.sites, forest, arms, batch.ravel()) + recorder.visits(batch.ravel())
            ranks = forest.ranks(forest.reads)[batch]
            kept = batch.shape[1] - int((ranks >= 0).any(0).argmax())
            options = {"logits_to_keep": kept} if path.trims_logits else {}
            with visiting(path.model, visits), suppress(Stop):
                logits = path.model(input_ids=self._ids(batch, len(arms)), use_cache=False, **options).logits
                logits, ranks = logits[:, -kept:].reshape(len(arms), -1, logits.shape[-1]), ranks[:, -kept:].ravel()
                if states is None:
                    states = logits.new_empty((len(arms), len(forest.reads), logits.shape[-1]), dtype=torch.float32)
                read, where = np.unique(ranks, return_index=True)
                states[:, read[read >= 0]] = logits[:, where[read >= 0]].float()
        return Outputs(states, recorder.results())

    def sample(self, arms: Sequence[Arm], copies: int, steps: int, choose: Chooser) -> None:
        """Through the model's own `generate`, which knows its kind of cache. The prompts must be of one length."""
        path, forest = self.path, self.forest
        [batch] = self.batches
        batch = batch.repeat(copies, 0)
        ids, sampled = self._ids(batch, len(arms)), 0
        hooks, length = ExitStack(), batch.shape[1]

        def place(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            # With a cache the model is fed the newest token, and without one the whole text again.
            columns = np.arange(length + sampled)[-kwargs["input_ids"].shape[1] :]
            nodes, new = batch[:, columns.clip(max=length - 1)].ravel(), np.tile(columns >= length, len(batch))
            hooks.close()
            hooks.enter_context(visiting(path.model, editing(path.sites, forest, arms, nodes, new)))

        def force(_: Tensor, scores: Tensor) -> Tensor:
            nonlocal sampled
            tokens = choose(scores.view(len(arms), -1, copies, scores.shape[-1]).float(), sampled)
            sampled += 1
            if tokens is None:
                raise Stop
            return torch.zeros_like(scores).scatter_(1, tokens.reshape(-1, 1).to(scores.device), 1.0)

        with hooks, path.model.register_forward_pre_hook(place, with_kwargs=True), suppress(Stop):
            path.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=steps,
                do_sample=False,
                use_cache=True,
                logits_processor=[force],
            )

    def _ids(self, batch: np.ndarray, arms: int) -> Tensor:
        return torch.from_numpy(self.forest.ids[batch]).to(self.path.device).repeat(arms, 1)
