"""The diffusion back end: items and arms in, scores out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any, cast

import diffusers
import numpy as np
import PIL
import torch
import transformers
from torch import Tensor

from defeater.backends.arms import for_items
from defeater.backends.batching import TooLargeError, free_bytes, in_batches
from defeater.backends.devices import choose_device, tensor_float32
from defeater.backends.diffusion.loading import adopt_pipeline, load_pipeline
from defeater.backends.diffusion.memo import Memo, rows
from defeater.backends.diffusion.preprocessing import eight_bit
from defeater.backends.diffusion.renderer import Renderer, Row
from defeater.backends.diffusion.sampler import Cell, Sampler
from defeater.backends.diffusion.scorers import Clip, Scorer, load_scorer, refuse_overlong
from defeater.backends.diffusion.sites import Place, Sites
from defeater.backends.interface import (
    UNSTEERED,
    Activations,
    Add,
    Arm,
    Damage,
    Exhibit,
    Proof,
    Readout,
    Resources,
    Score,
    Trace,
)
from defeater.errors import InputError, blaming
from defeater.study.diffusion import ClipContrast, DiffusionSpec, ImageMetric
from defeater.study.item import Item
from defeater.study.model import Metric
from defeater.study.positions import Positions

_MOST_MEMO_BYTES = 3 << 29
_PIXELS_THAT_REPAY_COMPILING = 400 * 512 * 512

# How far two ways of making one picture may differ: in any score, and in root-mean-square levels of 255.
# Rounding to 8 bits turns a last-digit difference into a whole level here and there, so neither can be zero.
_TOLERANCES = {"32-bit": (0.05, 1.0), "16-bit": (0.5, 4.0)}


class DiffusionModel:
    has_outliers = False

    def __init__(self, spec: DiffusionSpec, resources: Resources) -> None:
        self.spec, self.dtype, self._resources = spec, str(spec.dtype), resources
        if resources.model is not None:
            pipeline = adopt_pipeline(spec, resources.model)
        else:
            with blaming(field="model"):
                pipeline = load_pipeline(spec, resources.folders[spec.source], choose_device(resources.device))
        self.device = pipeline.unet.device
        self._memo = Memo(min(_MOST_MEMO_BYTES, free_bytes(self.device) // 4))
        self._sampler = Sampler(spec, pipeline, self._memo)
        self._sites = Sites(self._sampler)
        self._renderer = Renderer(self._sampler, self._sites, self._memo)
        self._scorers: dict[tuple[str, str, str], Scorer] = {}
        self._fast = True
        if resources.expected_cells * prod(self._sampler.size) >= _PIXELS_THAT_REPAY_COMPILING:
            with self._arithmetic():
                self._renderer.fuse()

    def conditions(self) -> dict[str, Any]:
        sampler, on_cuda = self._sampler, self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if on_cuda else self.device.type,
            **{library.__name__: str(library.__version__) for library in (torch, diffusers, transformers, PIL)},
            "dtype": self.dtype,
            "decoder_dtype": sampler.decoder_dtype,
            "tf32": self.spec.tf32 if on_cuda else "off",
            "attention": "sdpa",
            "fused_kernels": self._renderer.is_fused,
            "scheduler": type(sampler.pipeline.scheduler).__name__,
            "size": list(sampler.size),
            "generator": self.spec.generator,
        }

    def resolve(self, site: str) -> str:
        return self._sites.resolve(site)

    def width(self, site: str) -> int:
        return self._sites.grid(site).width

    def check(self, items: Sequence[Item], positions: Positions, readouts: Sequence[Readout], site: str) -> list[str]:
        self._sites.place(site, positions)
        self._check_readouts(readouts)
        self._check_prompts(items, readouts)
        warnings = []
        if self.spec.generator == "cuda" and self.device.type != "cuda":
            warnings.append("The study draws its noise on CUDA, so it will run only on a machine with a CUDA device.")
        if any(item.target or item.contrast for item in items):
            warnings.append("The items' own `target` and `contrast` columns are not used in scoring pictures.")
        return warnings

    def measure(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> list[np.ndarray]:
        return self._measure(items, arms, readouts, seeds, self._fast)

    def prove(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> Proof:
        chosen, edited = sorted({0, len(items) - 1}), [arm for arm in arms if arm.edits] or list(arms)
        few = for_items(list(dict.fromkeys((edited[0], edited[-1]))), chosen)
        levels = [readout for readout in readouts if isinstance(readout, Score | Damage)]
        sample = [items[at] for at in chosen], few, [Exhibit(cast(Metric, None)), *levels], seeds[-1:]
        fast, plain = (self._measure(*sample, fast=way) for way in (True, False))

        dtypes = {self.dtype, self._sampler.decoder_dtype, *(getattr(r.metric, "dtype", None) for r in levels)}
        tolerance, most_levels = _TOLERANCES["16-bit" if dtypes & {"float16", "bfloat16"} else "32-bit"]
        apart = float(np.sqrt(np.mean((fast[0].astype(np.float32) - plain[0]) ** 2, axis=(3, 4, 5))).max())
        ours, theirs = np.array(fast[1:]), np.array(plain[1:])
        difference = float(np.nan_to_num(np.abs(ours - theirs)).max(initial=0))
        note = ""
        if (np.isnan(ours) != np.isnan(theirs)).any():
            note = "only one of the two paths gave finite values"
        elif difference > tolerance or apart > most_levels:
            note = f"the two paths differed by {difference:.3g} in score and by {apart:.3g} levels in the pictures"
        self._fast = self._fast and not note
        return Proof("split" if self._fast else "plain", difference, tolerance, note)

    def trace(
        self, items: Sequence[Item], sites: Sequence[str], positions: Positions, seeds: Sequence[int] = (0,)
    ) -> Iterator[Trace]:
        self._check_prompts(items, ())
        places, pictures = [self._sites.place(site, positions) for site in sites], _unsteered(items, seeds)
        labels = places[0].labels()

        def read(part: slice) -> list[Trace]:
            with self._arithmetic():
                seen = self._renderer.read(pictures[part], places)
            return [
                Trace(row.item, row.cell.seed, list(found), labels)
                for row, *found in zip(pictures[part], *seen, strict=True)
            ]

        for batch in in_batches([1] * len(pictures), self._renderer.batch_size(), read):
            yield from batch

    def gradient(
        self, items: Sequence[Item], site: str, positions: Positions, metric: Metric, seeds: Sequence[int] = (0,)
    ) -> np.ndarray | None:
        scorer, pictures = self._scorer(metric), _unsteered(items, seeds)
        if not scorer.prepare.is_differentiable:
            return None

        def slope(part: slice) -> Tensor:
            vector = torch.zeros(self.width(site), device=self.device, requires_grad=True)
            arm = Arm("gradient", (Add(site, positions, cast(np.ndarray, vector)),))
            with self._arithmetic(), torch.enable_grad():
                made = self._renderer.differentiable([row._replace(arm=arm) for row in pictures[part]])
                return torch.autograd.grad(scorer.score(scorer.read(made), metric).sum(), vector)[0]

        self._memo.clear()  # a backward pass needs the room
        try:
            total = torch.stack(list(in_batches([1] * len(pictures), self._renderer.batch_size() // 16 or 1, slope)))
        except TooLargeError:
            return None
        mean = total.sum(0).cpu().numpy() / len(pictures)
        return mean if np.isfinite(mean).all() and mean.any() else None

    def _measure(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int], fast: bool
    ) -> list[np.ndarray]:
        self._check_readouts(readouts)
        self._check_prompts(items, readouts)
        reads = {r: self._sites.place(r.site, r.positions) for r in readouts if isinstance(r, Activations)}
        places = [self._sites.place(edit.site, edit.positions) for arm in arms for edit in arm.edits]
        places += reads.values()
        pictures, limit = _unsteered(items, seeds), self._renderer.batch_size()
        results = [self._blank(readout, reads, len(arms), len(pictures)) for readout in readouts]

        def measure_block(block: slice) -> None:
            """A batch of pictures under every arm. Arm by arm, so that a batch holds few different edits."""
            shared = pictures[block]
            if fast and places:
                prefixes = self._renderer.prefixes([row.cell for row in shared], places)
                shared = [row._replace(prefix=prefix) for row, prefix in zip(shared, prefixes, strict=True)]
            steered = [row._replace(arm=arm) for arm in arms for row in shared]
            try:
                batches = list(
                    in_batches([1] * len(steered), limit, lambda at: self._read(steered[at], readouts, fast))
                )
            except TooLargeError:
                self._memo.clear()
                raise
            for result, parts in zip(results, zip(*batches, strict=True), strict=False):
                result[:, block] = np.concatenate(parts).reshape(result[:, block].shape)

        with self._arithmetic():
            list(in_batches([1] * len(pictures), limit, measure_block))
        return [result.reshape(len(arms), len(items), len(seeds), *result.shape[2:]) for result in results]

    def _read(self, batch: list[Row], readouts: Sequence[Readout], fast: bool) -> list[np.ndarray]:
        reads = [self._sites.place(r.site, r.positions) for r in readouts if isinstance(r, Activations)]
        if len(reads) == len(readouts):
            return [_marked(seen) for seen in self._renderer.read(batch, reads)]
        pictures, activations = self._renderer.render(batch, reads, fast)
        features: dict[Scorer, Tensor] = {}

        def read(readout: Any) -> np.ndarray:
            if isinstance(readout, Activations):
                return _marked(activations.pop(0))
            if isinstance(readout, Exhibit):
                return eight_bit(pictures)
            if isinstance(readout, Damage) and readout.measure == "pixels":
                return _marked(((pictures - self._baselines(batch, fast)) / 255).square().mean((1, 2, 3)).sqrt())
            scorer = self._scorer(readout.metric)
            if scorer not in features:
                features[scorer] = scorer.read(pictures, stock=not fast)
            if isinstance(readout, Score):
                return _marked(scorer.score(features[scorer], readout.metric))
            return _marked(-cast(Clip, scorer).subject(features[scorer], [row.cell.prompt for row in batch]))

        return [read(readout) for readout in readouts]

    def _baselines(self, batch: list[Row], fast: bool) -> Tensor:
        """Each row's unsteered picture. Float16 holds whole levels and NaN exactly."""
        unsteered = {row.cell: row._replace(arm=UNSTEERED) for row in batch}

        def render(cells: list[Cell]) -> list[Tensor]:
            return rows(self._renderer.render([unsteered[cell] for cell in cells], (), fast)[0].half())

        return torch.stack(self._memo.fetch(("unsteered", fast), [row.cell for row in batch], render))

    def _blank(self, readout: Readout, reads: dict[Activations, Place], *shape: int) -> np.ndarray:
        if isinstance(readout, Exhibit):
            return np.zeros((*shape, *self._sampler.size, 3), np.uint8)
        if isinstance(readout, Activations):
            shape = *shape, len(reads[readout].labels()), reads[readout].grid.width
        return np.full(shape, np.nan, np.float32)

    def _scorer(self, metric: Metric) -> Scorer:
        if not isinstance(metric, ImageMetric):
            raise InputError(
                f"a metric of kind {metric.kind!r} reads text, and this model makes pictures",
                'Set kind = "clip" or "image-classifier" under [metric].',
                field="metric.kind",
            )
        if (key := (metric.kind, metric.source, metric.dtype)) not in self._scorers:
            folder = self._resources.folders[metric.source]
            self._scorers[key] = load_scorer(metric, folder, self._sampler.size, self.device)
        return self._scorers[key]

    def _check_readouts(self, readouts: Sequence[Readout]) -> None:
        for readout in readouts:
            measure = readout.measure if isinstance(readout, Damage) else None
            if measure in ("kl", "loss") or not isinstance(readout, Score | Damage | Exhibit | Activations):
                raise InputError(
                    f"{measure or 'a log-probability'!r} is read from text, and this model makes pictures",
                    'Measure collateral as "subject" or "pixels".',
                )
            if isinstance(readout, Score) or (isinstance(readout, Damage) and measure == "subject"):
                with blaming(field="metric"):
                    self._scorer(readout.metric).check(readout.metric)
                if measure and (self._sampler.vae is None or not isinstance(readout.metric, ClipContrast)):
                    raise InputError(
                        'the collateral "subject" needs a CLIP metric and a model that follows a prompt',
                        'Measure collateral as "pixels".',
                    )

    def _check_prompts(self, items: Sequence[Item], readouts: Sequence[Readout]) -> None:
        """The stock pipelines cut a long prompt short and carry on."""
        tokenizers = [getattr(self._sampler.pipeline, name, None) for name in ("tokenizer", "tokenizer_2")]
        limits = [(tokenizer, tokenizer.model_max_length) for tokenizer in tokenizers if tokenizer is not None]
        texts = {item.prompt: f"item {item.id}" for item in items}
        if self.spec.negative_prompt:
            texts[self.spec.negative_prompt] = "the negative prompt"
        for readout in readouts:
            if isinstance(readout, Damage) and readout.measure == "subject":
                clip = cast(Clip, self._scorer(readout.metric))
                limits.append((clip.tokenizer, clip.context))
        for tokenizer, context in limits:
            for text, name in texts.items():
                refuse_overlong(tokenizer, context, text, name)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        # Triton launches on the current CUDA device, wherever the tensors are.
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with tensor_float32(self.spec.tf32 == "all", self.spec.tf32 != "off"), torch.no_grad(), current:
            yield


def _unsteered(items: Sequence[Item], seeds: Sequence[int]) -> list[Row]:
    return [Row(UNSTEERED, at, Cell(item.prompt, int(seed))) for at, item in enumerate(items) for seed in seeds]


def _marked(values: Tensor) -> np.ndarray:
    return values.where(values.isfinite(), torch.nan).cpu().numpy()
