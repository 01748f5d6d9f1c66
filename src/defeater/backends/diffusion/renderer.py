"""Pictures under edits, by the fast path or the plain one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from defeater.backends.diffusion import prefix
from defeater.backends.diffusion.memo import Memo, split_rows
from defeater.backends.diffusion.prefix import Prefix
from defeater.backends.diffusion.sampler import Cell, Sampler
from defeater.backends.diffusion.sites import Place, Sites, Steering, editor, first_visit, reader
from defeater.backends.interface import UNSTEERED, Add, Arm, Edit
from defeater.backends.runtime.batching import fitting, in_batches
from defeater.backends.runtime.devices import has_triton, sent
from defeater.backends.runtime.hooks import Stop, Visitor, visiting

# A batch gains nothing once its first feature map has this many bytes. A GPU needs large ones to hide kernel launches.
_USEFUL_BYTES = {"cuda": 1 << 27, "cpu": 1 << 23}
_PEAK_IN_FIRST_MAPS = {"unet": 32, "decoder": 8}


class Row(NamedTuple):
    """One picture to make."""

    arm: Arm
    item: int
    cell: Cell
    prefix: Prefix | None = None


class Renderer:
    def __init__(self, sampler: Sampler, sites: Sites, memo: Memo) -> None:
        self._sampler, self._sites, self._memo = sampler, sites, memo
        self._layers: Mapping[nn.Module, Callable[..., Tensor]] = {}
        self._decoder: Callable[[Tensor], Tensor] | None = None

    @property
    def is_fused(self) -> bool:
        return bool(self._layers)

    def fuse(self) -> None:
        """Use the Triton kernels from now on, where they can be had. Compiling them takes a few seconds."""
        sampler = self._sampler
        if not has_triton(sampler.device):
            return
        from defeater.backends.diffusion.fusion import FusedDecoder, fused_layers

        self._layers = fused_layers(sampler.unet)
        sampler.unet.to(memory_format=torch.channels_last)
        self._decoder = FusedDecoder(sampler.vae) if FusedDecoder.fits(sampler.vae) else None

    def batch_size(self) -> int:
        sampler = self._sampler
        first_map = sampler.copies * prod(sampler.grid) * sampler.unet.config.block_out_channels[0]
        return self._fitting(first_map * sampler.dtype.itemsize, "unet")

    def prefixes(self, cells: Sequence[Cell], places: Sequence[Place]) -> list[Prefix]:
        cut = first_visit(places)
        with prefix.replacing(self._layers):
            return self._memo.fetch(cut, cells, partial(prefix.record, self._sampler, *cut))

    def render(self, rows: Sequence[Row], reads: Sequence[Place], fast: bool) -> tuple[Tensor, list[Tensor]]:
        """The pictures in whole levels, `[row, 3, y, x]`, and what was read at each place, `[row, position, d]`."""
        seen: list[list[Tensor]] = [[] for _ in reads]
        with prefix.replacing(self._layers if fast else {}):
            latents = self._denoise(rows, partial(self._readers, reads, seen))

        def decode(part: slice) -> Tensor:
            return self._sampler.decode(latents[part], self._decoder if fast else None).round()

        pictures = torch.cat(list(in_batches([1] * len(rows), self._decoder_batch_size(), decode)))
        return pictures, [torch.cat(steps, 1) for steps in seen]

    def unsteered(self, rows: Sequence[Row], fast: bool) -> Tensor:
        """Each row's picture without its edits. Float16 holds whole levels and NaN exactly."""
        plain = {row.cell: row._replace(arm=UNSTEERED) for row in rows}

        def render(cells: list[Cell]) -> list[Tensor]:
            return split_rows(self.render([plain[cell] for cell in cells], (), fast)[0].half())

        return torch.stack(self._memo.fetch(("unsteered", fast), [row.cell for row in rows], render))

    def read(self, rows: Sequence[Row], reads: Sequence[Place]) -> list[Tensor]:
        """Only the activations, running nothing past the last of them."""
        seen: list[list[Tensor]] = [[] for _ in reads]

        def stop_when_done(*_: Tensor) -> None:
            if all(len(steps) == len(place.steps) for steps, place in zip(seen, reads, strict=True)):
                raise Stop

        def visits(step: int) -> list[tuple[str, Visitor]]:
            return self._readers(reads, seen, step) + [(place.site, stop_when_done) for place in reads]

        with suppress(Stop):
            self._denoise(rows, visits)
        return [torch.cat(steps, 1) for steps in seen]

    def differentiable(self, rows: Sequence[Row]) -> Tensor:
        """The pictures, with a gradient that passes through their rounding."""
        levels = self._sampler.decode(self._denoise(rows, lambda _: []))
        return levels.detach().round() + (levels - levels.detach())

    def _denoise(self, rows: Sequence[Row], after_edits: Callable[[int], list[tuple[str, Visitor]]]) -> Tensor:
        sampler, steerings = self._sampler, self._steerings(rows)
        prefixes = [row.prefix for row in rows if row.prefix is not None]

        def predict(step: int, call: Callable[[], Tensor]) -> Tensor:
            edits = [(s.place.site, editor(s, step, sampler.copies)) for s in steerings if step in s.place.steps]
            with visiting(sampler.unet, edits + after_edits(step)):
                return prefix.replay(sampler.unet, prefixes, step, call) if prefixes else call()

        # A backward pass through many steps recomputes each in turn, so that its memory is that of one.
        around = partial(checkpoint, predict, use_reentrant=False) if torch.is_grad_enabled() else predict
        return sampler.denoise([row.cell for row in rows], around)

    def _steerings(self, rows: Sequence[Row]) -> list[Steering]:
        device = self._sampler.device
        items = sent([row.item for row in rows], device)

        def uploaded(edit: Edit) -> Edit:
            if not isinstance(edit, Add):
                return edit
            return replace(edit, vector=cast(np.ndarray, sent(edit.vector, device, torch.float32)))

        steerings, start = [], 0
        for arm, run in groupby(rows, lambda row: row.arm):
            part = slice(start, start + len(list(run)))
            steerings += [
                Steering(uploaded(e), self._sites.place(e.site, e.positions), part, items[part]) for e in arm.edits
            ]
            start = part.stop
        return steerings

    def _readers(self, reads: Sequence[Place], seen: list[list[Tensor]], step: int) -> list[tuple[str, Visitor]]:
        due = [(place, into) for place, into in zip(reads, seen, strict=True) if step in place.steps]
        return [(place.site, reader(place, self._sampler.copies, into)) for place, into in due]

    def _decoder_batch_size(self) -> int:
        sampler = self._sampler
        if sampler.vae is None:
            return self.batch_size()
        last_map = prod(sampler.size) * sampler.vae.config.block_out_channels[0]
        return self._fitting(last_map * getattr(torch, str(sampler.decoder_dtype)).itemsize, "decoder")

    def _fitting(self, map_bytes: int, network: str) -> int:
        device = self._sampler.device
        useful = _USEFUL_BYTES.get(device.type, _USEFUL_BYTES["cpu"]) * (2 if network == "decoder" else 1)
        return fitting(device, map_bytes * _PEAK_IN_FIRST_MAPS[network], min(256, useful // map_bytes))
