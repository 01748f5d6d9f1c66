"""The Triton kernels, against float64 and within whole models. With TRITON_INTERPRET=1 they also run without a GPU."""

import os

import by_hand
import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

pytest.importorskip("triton")
if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
    pytest.skip("Triton needs a GPU", allow_module_level=True)

from defeater import LanguageModel
from defeater.backends.language.fast import fusion, kernels
from defeater.backends.runtime.devices import choose_device

DEVICE = choose_device(None)
CLOSE = {"atol": 4e-3, "rtol": 4e-3}  # a few roundings to float16


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half().to(DEVICE)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("silu", functional.silu), ("gelu", functional.gelu), ("tanh-gelu", torch.nn.GELU("tanh"))],
)
def test_gates(activation, function):
    gate, value = (2 * drawn(2, 3, 2200)).chunk(2, -1)

    found = kernels.gated(gate, value, activation)

    torch.testing.assert_close(found.double(), function(gate.double()) * value, atol=1e-5, rtol=2e-3)


def test_a_rotation_multiplies_pairs_as_complex_numbers():
    query, key, angles = drawn(3, 7, 6, 24).transpose(1, 2), drawn(3, 2, 7, 24), drawn(1, 7, 12).double()

    found = kernels.rotated(query, key, angles.cos().repeat(1, 1, 2).half(), angles.sin().repeat(1, 1, 2).half())

    for states, ours in zip((query, key), found, strict=True):
        turned = torch.complex(*states.double().chunk(2, -1)) * torch.exp(1j * angles)
        torch.testing.assert_close(ours.double(), torch.cat([turned.real, turned.imag], -1), **CLOSE)


def test_a_total_of_logits_is_finite_only_if_it_should_be():
    logits = 30 * drawn(5, 5000)
    logits[0, :4000], logits[1, 4500], logits[2, 3] = -torch.inf, torch.nan, torch.inf

    found = kernels.log_total(logits)

    assert found.isfinite().tolist() == [True, False, False, True, True]
    torch.testing.assert_close(found[[0, 3, 4]].double(), logits[[0, 3, 4]].double().logsumexp(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("places", [1, 3])
def test_attention_over_segments_is_one_softmax_and_a_nan_stays_in_its_row(places, cap):
    heads, items, rows, group, d = 2, 2, 24, 3, 24
    queries = drawn(heads, rows, places, group, d)
    segments = [drawn(2, heads, groups, count + 1, d)[..., :count, :] for groups, count in [(2, 70), (8, 5), (24, 2)]]
    mask = torch.where(drawn(items, 1, places, 1, 77) > -0.5, 0.0, -torch.inf)
    mask[0, ..., :70], mask[..., -1] = -torch.inf, 0  # the first item has no prefix
    segments[2][0, :, 5] = torch.nan
    keys, values = torch.cat([one.double().repeat_interleave(rows // one.shape[2], 2) for one in segments], 3)
    scores = 0.3 * torch.einsum("hrpgd,hrkd->hrpgk", queries.double(), keys)
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask.repeat_interleave(rows // items, 0)[:, 0]

    found = kernels.attended(queries, segments, mask, 0.3, cap)

    expected = torch.einsum("hrpgk,hrkd->hrpgd", scores.softmax(-1), values)
    assert expected.isnan().any(dim=(0, 2, 3, 4)).nonzero().tolist() == [[5]]
    torch.testing.assert_close(found.double(), expected, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("architecture", tiny.SETTINGS)
def test_a_fused_model_stays_near_float32(architecture, monkeypatch, caplog):
    monkeypatch.setattr(fusion, "has_triton", lambda _: True)
    model, prompts = tiny.model(architecture).to(DEVICE), ["The dog saw a cat in the old house", "My cat is"]
    job = prompts, by_hand.blocks(model)[1], np.random.default_rng(0).normal(size=(2, 32)), "last"
    expected = by_hand.sweep(model, tiny.tokenizer(), *job, [" cat", " hippo"])
    lm = LanguageModel(model.half(), tiny.tokenizer())

    assert_allclose(lm.sweep(*job, answers=[" cat", " hippo"]), expected, atol=30 * torch.finfo(torch.half).eps)
    lm.generate(*job, tokens=3)  # whose self-check decodes on both paths
    assert "plain forward pass" not in caplog.text
