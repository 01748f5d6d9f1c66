"""The diffusion back end: items and arms in, scores out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, cast

import diffusers
import numpy as np
import PIL
import torch
import transformers
from torch import Tensor

from defeater.backends.arms import for_items
from defeater.backends.diffusion.loading import adopt_pipeline, load_pipeline
from defeater.backends.diffusion.memo import Memo
from defeater.backends.diffusion.readings import Readings
from defeater.backends.diffusion.renderer import Renderer, Row
from defeater.backends.diffusion.sampler import Cell, Sampler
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
from defeater.backends.runtime.batching import TooLargeError, in_batches
from defeater.backends.runtime.devices import choose_device, launching, tensor_float32
from defeater.backends.runtime.memory import free_bytes
from defeater.errors import blaming
from defeater.study.diffusion import DiffusionSpec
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
        self.spec, self.dtype = spec, str(spec.dtype)
        if resources.model is not None:
            pipeline = adopt_pipeline(spec, resources.model)
        else:
            with blaming(field="model"):
                pipeline = load_pipeline(spec, resources.folders[spec.source], choose_device(resources.device))
        self.device = pipeline.unet.device
        self._on_cuda = self.device.type == "cuda"
        self._memo = Memo(min(_MOST_MEMO_BYTES, free_bytes(self.device) // 4))
        self._sampler = Sampler(spec, pipeline, self._memo)
        self._sites = Sites(self._sampler)
        self._renderer = Renderer(self._sampler, self._sites, self._memo)
        self._readings = Readings(self._sampler, resources.folders)
        self._fast = True
        if resources.expected_cells * prod(self._sampler.size) >= _PIXELS_THAT_REPAY_COMPILING:
            with self._arithmetic():
                self._renderer.fuse()

    def conditions(self) -> dict[str, Any]:
        sampler = self._sampler
        return {
            "device": self.device.type,
            "gpu": torch.cuda.get_device_name(self.device) if self._on_cuda else None,
            **{library.__name__: str(library.__version__) for library in (torch, diffusers, transformers, PIL)},
            "dtype": self.dtype,
            "decoder_dtype": sampler.decoder_dtype,
            "tf32": self.spec.tf32 if self._on_cuda else "off",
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
        self._readings.check(items, readouts)
        warnings = []
        if self.spec.generator == "cuda" and not self._on_cuda:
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
        self._readings.check(items, ())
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
        scorer, pictures = self._readings.scorer(metric), _unsteered(items, seeds)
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
        return mean if np.isfinite(mean).all() else None

    def _measure(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int], fast: bool
    ) -> list[np.ndarray]:
        self._readings.check(items, readouts)
        places = [self._sites.place(edit.site, edit.positions) for arm in arms for edit in arm.edits]
        places += self._places_read(readouts)
        pictures, limit = _unsteered(items, seeds), self._renderer.batch_size()
        results = [self._blank(readout, len(arms), len(pictures)) for readout in readouts]

        def measure_block(block: slice) -> None:
            """A batch of pictures under every arm. Arm by arm, so that a batch holds few different edits."""
            shared = pictures[block]
            if fast and places:
                prefixes = self._renderer.prefixes([row.cell for row in shared], places)
                shared = [row._replace(prefix=prefix) for row, prefix in zip(shared, prefixes, strict=True)]
            steered = [row._replace(arm=arm) for arm in arms for row in shared]
            batches = list(in_batches([1] * len(steered), limit, lambda at: self._read(steered[at], readouts, fast)))
            if self._on_cuda:
                torch.cuda.synchronize()
            for result, parts in zip(results, zip(*batches, strict=True), strict=False):
                result[:, block] = np.concatenate(parts).reshape(result[:, block].shape)

        with self._arithmetic():
            try:
                list(in_batches([1] * len(pictures), limit, measure_block))
                return [result.reshape(len(arms), len(items), len(seeds), *result.shape[2:]) for result in results]
            except TooLargeError:
                if not self._memo.give_up():
                    raise
        return self._measure(items, arms, readouts, seeds, fast)

    def _read(self, batch: list[Row], readouts: Sequence[Readout], fast: bool) -> list[Tensor]:
        """On the host once the device has caught up. Not waiting lets the next batch be queued while this one runs."""
        places = self._places_read(readouts)
        if len(places) == len(readouts):
            values = self._renderer.read(batch, places)
        else:
            pictures, seen = self._renderer.render(batch, places, fast)
            unsteered = partial(self._renderer.unsteered, batch, fast)
            read = self._readings.reader(pictures, [row.cell.prompt for row in batch], unsteered, stock=not fast)
            values = [
                seen.pop(0) if isinstance(readout, Activations) else read(cast(Score, readout)) for readout in readouts
            ]
        marked = (v.where(v.isfinite(), torch.nan) if v.is_floating_point() else v for v in values)
        return [value.to("cpu", non_blocking=self._on_cuda) for value in marked]

    def _places_read(self, readouts: Sequence[Readout]) -> list[Place]:
        return [self._sites.place(r.site, r.positions) for r in readouts if isinstance(r, Activations)]

    def _blank(self, readout: Readout, *shape: int) -> np.ndarray:
        if isinstance(readout, Exhibit):
            return np.zeros((*shape, *self._sampler.size, 3), np.uint8)
        for place in self._places_read([readout]):
            shape = *shape, len(place.labels()), place.grid.width
        return np.full(shape, np.nan, np.float32)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with tensor_float32(self.spec.tf32 == "all", self.spec.tf32 != "off"), launching(self.device), torch.no_grad():
            yield


def _unsteered(items: Sequence[Item], seeds: Sequence[int]) -> list[Row]:
    return [Row(UNSTEERED, at, Cell(item.prompt, int(seed))) for at, item in enumerate(items) for seed in seeds]
