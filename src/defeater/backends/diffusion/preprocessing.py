"""A scorer's own preparation of 8-bit pictures, done on the device where that gives the very same numbers."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_ONE = 1 << 22  # Pillow resamples 8-bit pictures with weights in this fixed point


class Preprocessing:
    """Always Pillow's flavour of the processor, so that a score does not depend on whether torchvision is installed."""

    def __init__(self, processor: Any, size: tuple[int, int], device: torch.device) -> None:
        self._processor = processor
        self._resamplers = [matrix.to(device) for matrix in _resamplers(processor, size)]
        normalises = getattr(processor, "do_normalize", False)
        self._mean = torch.tensor(processor.image_mean if normalises else 0.0, device=device).view(-1, 1, 1)
        self._spread = torch.tensor(processor.image_std if normalises else 1.0, device=device).view(-1, 1, 1)
        # Processors differ in many small ways, so this one is asked instead of being trusted to be ordinary.
        noise = torch.randint(256, (1, 3, *size), generator=torch.Generator().manual_seed(0)).float().to(device)
        ours, theirs = self._on_device(noise), self.stock(noise)
        self.is_differentiable = ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-5)

    def __call__(self, pictures: Tensor) -> Tensor:
        """`pictures` is `[row, 3, y, x]`, in whole levels from 0 to 255."""
        return self._on_device(pictures) if self.is_differentiable else self.stock(pictures)

    def stock(self, pictures: Tensor) -> Tensor:
        images = [Image.fromarray(picture) for picture in eight_bit(pictures).cpu().numpy()]
        return self._processor(images=images, return_tensors="pt")["pixel_values"].to(pictures.device)

    def _on_device(self, pictures: Tensor) -> Tensor:
        down, across = self._resamplers
        # Float64 holds Pillow's integer sums exactly. It resamples each axis in turn, and rounds in between.
        resized = _whole(down @ _whole(pictures.double() @ across.T))
        scale = self._processor.rescale_factor if getattr(self._processor, "do_rescale", False) else 1.0
        return ((resized * scale).float() - self._mean) / self._spread


def eight_bit(pictures: Tensor) -> Tensor:
    """`[row, y, x, 3]`. A picture of NaN comes out black, so its scores must be marked apart."""
    return pictures.nan_to_num().byte().permute(0, 2, 3, 1).contiguous()


def _whole(levels: Tensor) -> Tensor:
    """Rounded half up and clipped. The gradient passes through the rounding."""
    levels = levels.clamp(0, 255)
    rounded = (levels.detach() + 0.5).floor()
    return rounded + (levels - levels.detach()) if levels.requires_grad else rounded


def _resamplers(processor: Any, size: tuple[int, int]) -> list[Tensor]:
    """For each axis, the matrix that resizes and then crops the centre."""
    wanted = dict((getattr(processor, "do_resize", False) and processor.size) or {})
    resized, cropped = (wanted.get("height") or size[0], wanted.get("width") or size[1]), None
    if edge := wanted.get("shortest_edge"):
        if share := getattr(processor, "crop_pct", None):
            edge, cropped = int(edge / share), (edge, edge)
        resized = int(edge * size[0] / min(size)), int(edge * size[1] / min(size))
    if getattr(processor, "do_center_crop", False):
        cropped = processor.crop_size["height"], processor.crop_size["width"]
    matrices = []
    for old, new, kept in zip(size, resized, cropped or resized, strict=True):
        # Resizing the identity makes Pillow show its own weights, whatever the filter.
        identity = Image.fromarray(np.eye(old, dtype=np.int32) * _ONE)
        weights = np.asarray(identity.resize((old, new), getattr(processor, "resample", None))) / _ONE
        matrices.append(torch.from_numpy(weights[max(0, (new - kept) // 2) :][:kept]))
    return matrices
