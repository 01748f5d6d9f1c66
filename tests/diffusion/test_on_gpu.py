"""The fused path on CUDA gives what the CPU gives."""

import numpy as np
import pytest
import torch

from defeater.backends.diffusion import open_backend
from defeater.backends.interface import UNSTEERED, Add, Arm, Clamp, Damage, Resources, Score
from defeater.study.diffusion import ClipContrast, DiffusionSpec
from defeater.study.item import Item
from defeater.study.positions import Region


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_guided_steps_edits_and_the_gradient_agree_with_the_cpu(folders):
    spec = DiffusionSpec(source="sdxl", steps=3, guidance=2.0, tf32="off")
    metric, items = ClipContrast(source="clip", target="open", contrast="closed"), [Item("a", "a"), Item("b", "bee")]
    site, region, vector = "down_blocks.2.attentions.1", Region(rows=(1, 3), steps=(0, 1)), np.linspace(-9, 9, 16)
    arms = [UNSTEERED, Arm("add", (Add(site, region, vector),)), Arm("clamp", (Clamp(site, region, None, -vector),))]
    readouts = [Score(metric), Damage("pixels", metric)]
    cpu, gpu = (open_backend(spec, Resources(folders, device, expected_cells=10**6)) for device in ("cpu", "cuda"))

    expected, measured = (backend.measure(items, arms, readouts, [0, 1]) for backend in (cpu, gpu))
    slopes = [backend.gradient(items, site, region, metric) for backend in (cpu, gpu)]

    assert gpu.conditions()["fused_kernels"]
    np.testing.assert_allclose(measured[0], expected[0], atol=0.03)
    np.testing.assert_allclose(measured[1], expected[1], atol=1e-3)
    np.testing.assert_allclose(*slopes, atol=0.02 * np.abs(slopes[0]).max())
