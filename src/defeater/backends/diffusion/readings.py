"""Readouts of finished pictures: which are possible, and their values."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from defeater.backends.diffusion.preprocessing import eight_bit
from defeater.backends.diffusion.sampler import Sampler
from defeater.backends.diffusion.scorers import Clip, Scorer, load_scorer, refuse_overlong
from defeater.backends.interface import Damage, Exhibit, LogProbs, Readout, Score
from defeater.errors import InputError, blaming
from defeater.study.diffusion import ClipContrast, ImageMetric
from defeater.study.item import Item
from defeater.study.model import Metric


class Readings:
    def __init__(self, sampler: Sampler, folders: Mapping[str, Path]) -> None:
        self._sampler, self._folders = sampler, folders
        self._scorers: dict[tuple[str, str, str], Scorer] = {}

    def scorer(self, metric: Metric) -> Scorer:
        if not isinstance(metric, ImageMetric):
            raise InputError(
                f"a metric of kind {metric.kind!r} reads text, and this model makes pictures",
                'Set kind = "clip" or "image-classifier" under [metric].',
                field="metric.kind",
            )
        if (key := (metric.kind, metric.source, metric.dtype)) not in self._scorers:
            folder = self._folders[metric.source]
            self._scorers[key] = load_scorer(metric, folder, self._sampler.size, self._sampler.device)
        with blaming(field="metric"):
            self._scorers[key].check(metric)
        return self._scorers[key]

    def check(self, items: Sequence[Item], readouts: Sequence[Readout]) -> None:
        """The stock pipelines would cut a long prompt short and carry on."""
        tokenizers = [getattr(self._sampler.pipeline, name, None) for name in ("tokenizer", "tokenizer_2")]
        limits = [(tokenizer, tokenizer.model_max_length) for tokenizer in tokenizers if tokenizer is not None]
        for readout in readouts:
            if isinstance(readout, LogProbs) or (isinstance(readout, Damage) and readout.measure in ("kl", "loss")):
                raise InputError("a picture has no log-probabilities", 'Measure collateral as "subject" or "pixels".')
            if isinstance(readout, Score):
                self.scorer(readout.metric)
            elif isinstance(readout, Damage) and readout.measure == "subject":
                if self._sampler.vae is None or not isinstance(readout.metric, ClipContrast):
                    raise InputError(
                        'the collateral "subject" needs a CLIP metric and a model that follows a prompt',
                        'Set collateral = "pixels".',
                        field="steer.collateral",
                    )
                clip = cast(Clip, self.scorer(readout.metric))
                limits.append((clip.tokenizer, clip.context))
        texts = {item.prompt: f"item {item.id}" for item in items}
        if negative := self._sampler.spec.negative_prompt:
            texts[negative] = "the negative prompt"
        for tokenizer, context in limits:
            for text, name in texts.items():
                refuse_overlong(tokenizer, context, text, name)

    def reader(
        self, pictures: Tensor, prompts: Sequence[str], unsteered: Callable[[], Tensor], stock: bool
    ) -> Callable[[Score | Damage | Exhibit], Tensor]:
        """Reads one batch, which passes through each scorer once. `stock` uses the scorer's own image processor."""
        features: dict[Scorer, Tensor] = {}

        def read(readout: Score | Damage | Exhibit) -> Tensor:
            if isinstance(readout, Exhibit):
                return eight_bit(pictures)
            if isinstance(readout, Damage) and readout.measure == "pixels":
                return torch.sqrt(((pictures - unsteered()) / 255).square().mean((1, 2, 3)))
            if (scorer := self.scorer(readout.metric)) not in features:
                features[scorer] = scorer.read(pictures, stock)
            if isinstance(readout, Score):
                return scorer.score(features[scorer], readout.metric)
            return -cast(Clip, scorer).subject(features[scorer], prompts)

        return read
