"""The back end for text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from defeater.backends.batching import in_batches
from defeater.backends.hooks import twin
from defeater.backends.interface import (
    UNSTEERED,
    Activations,
    Add,
    Arm,
    Exhibit,
    Proof,
    Readout,
    Resources,
    Score,
    Trace,
)
from defeater.backends.language.forest import Forest
from defeater.backends.language.loading import dtype_name
from defeater.backends.language.plain import PlainPath
from defeater.backends.language.prompts import Prompt, Prompter
from defeater.backends.language.proof import Referee
from defeater.backends.language.questions import answers_of
from defeater.backends.language.readings import Reader, Reading
from defeater.backends.language.runner import Runner
from defeater.backends.language.sampler import Sampler, stream
from defeater.backends.language.scorers import Scorer, open_scorer
from defeater.backends.language.sites import Sites
from defeater.backends.language.slips import slips
from defeater.backends.language.validation import placed
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast, Function, LanguageSpec, Sampling, TextClassifier, WordList
from defeater.study.model import Metric
from defeater.study.positions import Positions


class Engine:
    """Implements `Backend`. It works on twins that share the model's weights, so the model itself is never touched."""

    has_outliers = True

    def __init__(
        self, model: Any, tokenizer: Any, spec: LanguageSpec | None = None, resources: Resources | None = None
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.spec, self.resources = spec or LanguageSpec(source="-"), resources or Resources({})
        self.dtype = dtype_name(model)
        # Offloaded weights lie on no device until they are used.
        self.device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
        self.context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._prompter = Prompter(tokenizer, self.spec, self.context)
        own = twin(model)
        self._sites = Sites(own, self.device)
        self._plain = Runner(PlainPath(own, self._sites, self.device), self._sites, self.device)
        self._referee = Referee(self._plain, self._prompter, "tf32" if self._rounds_to_tf32() else self.dtype)
        self._scorers: dict[Metric, Scorer] = {}

    def conditions(self) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "dtype": self.dtype,
            "attention": self.model.config._attn_implementation,
            "tf32": self._rounds_to_tf32(),
            "start_token": bool(self._prompter.start),
        }

    def resolve(self, site: str) -> str:
        return self._sites.resolve(site)

    def width(self, site: str) -> int:
        return self._sites[site].width

    def check(self, items: Sequence[Item], positions: Positions, readouts: Sequence[Readout], site: str) -> list[str]:
        self.resolve(site)
        prompts = self._prompts(items)
        for prompt in prompts:
            prompt.chosen(positions)
        if prompts:
            Reading(self._prompter, prompts, self._sorted(prompts, readouts)[0])
        for readout in readouts:
            # The caller's function is not needed to freeze a study, only to run it.
            if isinstance(readout, Score) and isinstance(readout.metric, TextClassifier):
                self._scorer(readout.metric)
        answers = [
            list({answer: None for one in readouts for terms in answers_of(one, item) for answer, _ in terms})
            for item in items
        ]
        return slips(self._prompter, prompts, answers)

    def measure(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> list[np.ndarray]:
        if not (items and arms and seeds):
            raise InputError("there is nothing to measure", "Give at least one prompt, one arm and one seed.")
        prompts = self._prompts(items)
        arms, (direct, samplings) = placed(arms, self._sites, prompts), self._sorted(prompts, readouts)
        reading = Reading(self._prompter, prompts, direct)
        with self._arithmetic():
            runner = self._referee.runner(prompts, arms, direct, samplings)
            read = iter(runner.read(reading, arms) if direct else ())
            texts = {sampling: self._texts(runner, prompts, arms, seeds, sampling) for sampling in samplings}
            results = []
            for readout in readouts:
                if (sampling := _sampling(readout)) is None:
                    results.append(next(read)[:, :, None].repeat(len(seeds), 2))
                elif isinstance(readout, Score):
                    results.append(self._scores(readout.metric, items, *texts[sampling]))
                else:
                    results.append(texts[sampling][0])
        return results

    def prove(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> Proof:
        prompts = self._prompts(items)
        with self._arithmetic():
            return self._referee.prove(prompts, placed(arms, self._sites, prompts), *self._sorted(prompts, readouts))

    def trace(
        self, items: Sequence[Item], sites: Sequence[str], positions: Positions, seeds: Sequence[int] = (0,)
    ) -> Iterator[Trace]:
        index = 0
        for forest, activations in self._trace(self._prompts(items), sites, positions):
            chosen = forest.chosen(positions)
            counts = forest.counts(chosen).tolist()
            labels = self.tokenizer.batch_decode(forest.ids[chosen, None].tolist(), clean_up_tokenization_spaces=False)
            for stop, *own in zip(np.cumsum(counts), *(site.split(counts) for site in activations), strict=True):
                yield from (Trace(index, seed, own, labels[stop - len(own[0]) : stop]) for seed in seeds)
                index += 1

    def gradient(
        self, items: Sequence[Item], site: str, positions: Positions, metric: Metric, seeds: Sequence[int] = (0,)
    ) -> np.ndarray | None:
        if not isinstance(metric, Contrast):
            return None
        reading, path = Reading(self._prompter, self._prompts(items), [Score(metric)]), self._plain.path

        def summed(part: slice) -> torch.Tensor:
            vector: Any = torch.zeros(self.width(site), requires_grad=True)
            forest, arms = Forest(reading.trees[part]), [Arm("gradient", (Add(self.resolve(site), positions, vector),))]
            prepared = path.prepare(forest, arms)
            [scores] = Reader(reading, forest, path.head, prepared).read(prepared.run(arms))
            return torch.autograd.grad(scores.sum(), vector)[0]

        # Every layer's activations are kept for the backward pass, for each answer that repeats the prompt.
        costs = [len(tree) * len(tree.reads) * len(self._sites.blocks) for tree in reading.trees]
        with self._arithmetic(), torch.enable_grad():
            return (torch.stack(list(in_batches(costs, self._plain.tokens(), summed))).sum(0) / len(items)).numpy()

    def _prompts(self, items: Sequence[Item]) -> list[Prompt]:
        prompts = self._prompter.prompts(items)
        for prompt in prompts:
            self._prompter.fit(prompt, 0)
        return prompts

    def _sorted(self, prompts: Sequence[Prompt], readouts: Sequence[Readout]) -> tuple[list[Readout], list[Sampling]]:
        """The readouts of the prompts' own forward pass, and the distinct ways in which the others sample."""
        direct = [
            replace(readout, site=self.resolve(readout.site)) if isinstance(readout, Activations) else readout
            for readout in readouts
            if _sampling(readout) is None
        ]
        samplings = list(dict.fromkeys(filter(None, map(_sampling, readouts))))
        for prompt in prompts:
            self._prompter.fit(prompt, max((sampling.tokens for sampling in samplings), default=0))
        return direct, samplings

    def _trace(
        self, prompts: Sequence[Prompt], sites: Sequence[str], positions: Positions
    ) -> Iterator[tuple[Forest, list[torch.Tensor]]]:
        if not prompts:
            return
        watched = [Activations(self.resolve(site), positions) for site in sites]
        with self._arithmetic():
            probes = [Activations(one.site) for one in watched]
            batches = self._referee.runner(prompts, [UNSTEERED], probes, []).trace(prompts, watched)
        while True:
            # Entered for each batch, so that the caller's own code between them keeps its gradients.
            with self._arithmetic():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _sample(
        self,
        runner: Runner,
        prompts: Sequence[Prompt],
        arms: Sequence[Arm],
        seeds: Sequence[int],
        sampling: Sampling,
        endless: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        ends = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        endings = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        # An output layer is often padded past the last token that has any text.
        banned = set(range(len(self.tokenizer), self._sites.vocabulary))
        if endless:
            banned |= {token for token in endings | self._prompter.special if token < self._sites.vocabulary}

        def sampler(some: Sequence[Prompt], copies: Sequence[int]) -> Sampler:
            return Sampler(sampling, [[stream(one.item, seed) for seed in copies] for one in some], endings, banned)

        return runner.sample(prompts, arms, seeds, sampling.tokens, sampler)

    def _texts(
        self, runner: Runner, prompts: Sequence[Prompt], arms: Sequence[Arm], seeds: Sequence[int], sampling: Sampling
    ) -> tuple[np.ndarray, np.ndarray]:
        tokens, broken = self._sample(runner, prompts, arms, seeds, sampling)
        texts = np.empty(broken.shape, object)
        for index, prompt in enumerate(prompts):
            replies = [row[row >= 0].tolist() for row in tokens[:, index].reshape(-1, sampling.tokens)]
            texts[:, index] = np.array(self._prompter.continuations(prompt, replies), object).reshape(len(arms), -1)
        return texts, broken

    def _scores(self, metric: Any, items: Sequence[Item], texts: np.ndarray, broken: np.ndarray) -> np.ndarray:
        prompts = [items[index].prompt for index in np.indices(texts.shape)[1].ravel()]
        scores = np.array(self._scorer(metric)(prompts, texts.ravel().tolist()), float).reshape(texts.shape)
        return np.where(broken | ~np.isfinite(scores), np.nan, scores)

    def _scorer(self, metric: WordList | TextClassifier | Function) -> Scorer:
        if metric not in self._scorers:
            self._scorers[metric] = open_scorer(metric, self.resources, self.device)
        return self._scorers[metric]

    def _rounds_to_tf32(self) -> bool:
        return self.spec.tf32 and self.dtype == "float32" and self.device.type == "cuda"

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """The declared precision, whatever the caller has set around the call."""
        products = torch.backends.cuda.matmul
        before, products.fp32_precision = products.fp32_precision, "tf32" if self.spec.tf32 else "ieee"
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            products.fp32_precision = before


def _sampling(readout: Readout) -> Sampling | None:
    """How the readout samples text, if it does."""
    if not isinstance(readout, Score | Exhibit):
        return None
    if isinstance(readout.metric, WordList | TextClassifier | Function):
        return readout.metric.sampling
    if not isinstance(readout.metric, Contrast):
        raise InputError(
            f"the metric {readout.metric.kind!r} scores pictures, and this is a language model",
            'Choose "contrast", "words", "classifier" or "function".',
            field="metric.kind",
        )
    return Sampling() if isinstance(readout, Exhibit) else None
