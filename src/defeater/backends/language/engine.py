"""The back end for text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from defeater.backends.interface import UNSTEERED, Activations, Add, Arm, Proof, Readout, Resources, Score, Trace
from defeater.backends.language.forest import Forest
from defeater.backends.language.generation import Writer, sampling_of
from defeater.backends.language.loading import dtype_name
from defeater.backends.language.plain import PlainPath
from defeater.backends.language.prompts import Prompt, Prompter
from defeater.backends.language.proof import Job, Referee
from defeater.backends.language.questions import answers_of
from defeater.backends.language.readings import Reader, Reading
from defeater.backends.language.runner import Runner
from defeater.backends.language.scorers import Scorer, open_scorer
from defeater.backends.language.sites import Sites
from defeater.backends.language.slips import slips
from defeater.backends.language.validation import placed
from defeater.backends.runtime.batching import in_batches
from defeater.backends.runtime.devices import launching, tensor_float32
from defeater.backends.runtime.hooks import twin
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast, LanguageSpec, TextClassifier
from defeater.study.model import Metric
from defeater.study.positions import Positions


class Engine:
    """Implements `Backend`. It works on twins that share the model's weights, so the model itself is never touched."""

    has_outliers = True

    def __init__(self, model: Any, tokenizer: Any, spec: LanguageSpec, resources: Resources) -> None:
        self.model, self.tokenizer, self.spec, self.resources = model, tokenizer, spec, resources
        self.context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._scorers: dict[Metric, Scorer] = {}
        self._mounted: object = None
        self._mount()

    def conditions(self) -> dict[str, Any]:
        return {
            "device": self.device.type,
            "processor": torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else torch.backends.cpu.get_cpu_capability(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "dtype": self.dtype,
            "attention": self.model.config._attn_implementation,
            "tf32": self._tf32,
            "start_token": bool(self._prompter.start),
        }

    def resolve(self, site: str) -> str:
        return self._sites.resolve(site)

    def width(self, site: str) -> int:
        return self._sites[site].width

    def check(self, items: Sequence[Item], positions: Positions, readouts: Sequence[Readout], site: str) -> list[str]:
        self.resolve(site)
        prompts = self._job(items, [UNSTEERED], readouts).reading.prompts if items else []
        for prompt in prompts:
            prompt.chosen(positions)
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
        job, results = self._job(items, arms, readouts), []
        prompts = job.reading.prompts
        with self._arithmetic():
            runner = self._referee.runner(job)
            read = iter(runner.read(job.reading, job.arms) if job.reading.readouts else ())
            samplings = dict.fromkeys(filter(None, map(sampling_of, readouts)))
            replies = {one: self._writer.write(runner, prompts, job.arms, seeds, one) for one in samplings}
            texts = {one: replies[one].texts(self._prompter, prompts) for one in samplings}
            for readout in readouts:
                if (sampling := sampling_of(readout)) is None:
                    results.append(next(read)[:, :, None].repeat(len(seeds), 2))
                elif isinstance(readout, Score):
                    results.append(self._scores(readout.metric, items, texts[sampling], replies[sampling].broken))
                else:
                    results.append(texts[sampling])
        return results

    def prove(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> Proof:
        job = self._job(items, arms, readouts)
        with self._arithmetic():
            return self._referee.prove(job)

    def trace(
        self, items: Sequence[Item], sites: Sequence[str], positions: Positions, seeds: Sequence[int] = (0,)
    ) -> Iterator[Trace]:
        index = 0
        for forest, activations in self._trace(self._prompter.prompts(items), sites, positions):
            chosen = forest.chosen(positions)
            counts = forest.counts(chosen).tolist()
            labels = self._prompter.labels(forest.ids[chosen].tolist())
            for stop, *own in zip(np.cumsum(counts), *(site.split(counts) for site in activations), strict=True):
                yield from (Trace(index, seed, own, labels[stop - len(own[0]) : stop]) for seed in seeds)
                index += 1

    def gradient(
        self, items: Sequence[Item], site: str, positions: Positions, metric: Metric, seeds: Sequence[int] = (0,)
    ) -> np.ndarray | None:
        if not isinstance(metric, Contrast):
            return None
        reading, path = self._job(items, [UNSTEERED], [Score(metric)]).reading, self._plain.path
        trees = sorted(reading.trees, key=len)

        def summed(part: slice) -> Tensor:
            vector: Any = torch.zeros(self.width(site), requires_grad=True)
            forest, arms = Forest(trees[part]), [Arm("gradient", (Add(self.resolve(site), positions, vector),))]
            prepared = path.prepare(forest, arms)
            [scores] = Reader(reading, forest, path.head, prepared).read(prepared.run(arms))
            return torch.autograd.grad(scores.sum(), vector)[0]

        # Every layer's activations are kept for the backward pass, for each answer that repeats the prompt.
        costs = [len(tree) * len(tree.reads) * len(self._sites.blocks) // 2 + 1 for tree in trees]
        with self._arithmetic(), torch.enable_grad():
            return (torch.stack(list(in_batches(costs, self._plain.tokens(), summed))).sum(0) / len(items)).numpy()

    def _mount(self) -> None:
        """Make the twins, and again whenever the caller has since moved the model, hooked it or swapped a module."""
        model = self.model
        # Offloaded weights lie on no device until they are used.
        device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
        state = device, model.dtype, _arrangement(model)
        if state == self._mounted:
            return
        self.device, self.dtype = device, dtype_name(model)
        self._tf32 = self.spec.tf32 and self.dtype == "float32" and device.type == "cuda"
        with self._arithmetic():
            self._sites = Sites(twin(model), device)
        self._prompter = Prompter(self.tokenizer, self.spec, self.context, self._sites.vocabulary)
        self._plain = Runner(PlainPath(self._sites, device), self._sites, device)
        self._referee = Referee(self._plain, self._prompter, "tf32" if self._tf32 else self.dtype)
        self._writer = Writer(model, self._prompter)
        self._mounted = state

    def _job(self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout]) -> Job:
        """Refuses whatever could not be measured."""
        if not (items and arms):
            raise InputError("there is nothing to measure", "Give at least one prompt and one arm.")
        self._mount()
        prompts = self._prompter.prompts(items)
        sampled = max((sampling.tokens for sampling in map(sampling_of, readouts) if sampling), default=0)
        for prompt in prompts:
            self._prompter.fit(prompt, sampled)
        direct = [
            replace(readout, site=self.resolve(readout.site)) if isinstance(readout, Activations) else readout
            for readout in readouts
            if sampling_of(readout) is None
        ]
        return Job(Reading(self._prompter, prompts, direct), placed(arms, self._sites, prompts), sampled)

    def _trace(
        self, prompts: Sequence[Prompt], sites: Sequence[str], positions: Positions
    ) -> Iterator[tuple[Forest, list[Tensor]]]:
        if not prompts:
            return
        self._mount()
        sites = [self.resolve(site) for site in sites]
        with self._arithmetic():
            job = Job(Reading(self._prompter, prompts, [Activations(site) for site in sites]), [UNSTEERED])
            batches = self._referee.runner(job).trace(prompts, [Activations(site, positions) for site in sites])
        while True:
            # Entered for each batch, so that the caller's own code between them keeps its gradients.
            with self._arithmetic():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _scores(self, metric: Metric, items: Sequence[Item], texts: np.ndarray, broken: np.ndarray) -> np.ndarray:
        prompts = [items[index].prompt for index in np.indices(texts.shape)[1].ravel()]
        scores = np.array(self._scorer(metric)(prompts, texts.ravel().tolist()), float).reshape(texts.shape)
        return np.where(broken | ~np.isfinite(scores), np.nan, scores)

    def _scorer(self, metric: Any) -> Scorer:
        if metric not in self._scorers:
            self._scorers[metric] = open_scorer(metric, self.resources, self.device)
        return self._scorers[metric]

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """The declared precision, whatever the caller has set around the call."""
        with (
            tensor_float32(self._tf32, self._tf32),
            launching(self.device),
            torch.autocast(self.device.type, enabled=False),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield


def _arrangement(model: Any) -> list[object]:
    """Its modules and their hooks. `modules()` takes three times as long, and the GPU waits for this."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return [(module, *module._forward_pre_hooks, *module._forward_hooks) for module in modules]
