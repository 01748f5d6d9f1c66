"""A scorer is fed what its own processor makes of the 8-bit picture."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from defeater.backends.diffusion.preprocessing import Preprocessing


def compare(processor, size):
    pictures = np.random.default_rng(1).integers(0, 256, (2, *size, 3), np.uint8)
    prepare = Preprocessing(processor, size, torch.device("cpu"))

    ours = prepare(torch.tensor(pictures).permute(0, 3, 1, 2).float())

    theirs = processor([Image.fromarray(picture) for picture in pictures], return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)  # one level is 0.015
    return prepare


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("CLIPImageProcessorPil", (512, 512)),
        ("ConvNextImageProcessorPil", (32, 32)),
        ("ViTImageProcessorPil", (48, 32)),
    ],
)
def test_the_usual_processors_are_matched_on_the_device(name, size):
    assert compare(getattr(transformers, name)(size=224), size).is_differentiable


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(4, 60), st.integers(4, 60), st.integers(4, 40), st.integers(4, 40), st.sampled_from([1, 2, 3]))
def test_any_size_crop_and_filter_gives_the_stock_pixels(height, width, edge, crop, resample):
    compare(transformers.CLIPImageProcessorPil(size=edge, crop_size=crop, resample=resample), (height, width))


def test_an_unusual_processor_does_the_work_itself():
    flips_channels = transformers.MobileViTImageProcessorPil(size=20, crop_size=16)

    assert not compare(flips_channels, (32, 32)).is_differentiable
