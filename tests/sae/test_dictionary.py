import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from defeater.errors import InputError
from defeater.sae import outliers
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.quality import Assessor, Unexplained


def identity(activation="relu", k=None, bias=0.0, threshold=None, **conventions):
    settings = Conventions("test", activation, k, **conventions)
    return Dictionary(torch.eye(2), torch.zeros(2), torch.eye(2), torch.full((2,), bias), settings, threshold)


def test_batchtopk_selects_within_one_item_whatever_its_batch_mates():
    sae, row = identity("batchtopk", 1), [3.0, 2.0]

    assert sae.encode(torch.tensor(row)).tolist() == [3, 0]
    assert sae.encode(torch.tensor([row, [1, 0.5]])).tolist() == [[3, 2], [0, 0]]
    assert sae.encode(torch.tensor([[row], [[5, 4]], [[1, 0.5]]]))[0].tolist() == [[3, 0]]


def test_a_stored_threshold_makes_rows_independent():
    sae = identity("jumprelu", threshold=torch.full((2,), 2.5))

    assert sae.encode(torch.tensor([[3, 2], [5, 4], [2.5, 0]])).tolist() == [[3, 0], [5, 4], [0, 0]]


def test_the_decoder_bias_comes_off_the_input_only_if_the_format_says_so():
    x = torch.tensor([3, 0.5])

    assert identity(bias=1.0).encode(x).tolist() == [2, 0]
    assert identity(bias=1.0, subtracts_bias=False).encode(x).tolist() == [3, 0.5]


def test_decoder_lengths_do_not_decide_the_top_k():
    sae = replace(identity("topk", 1), directions=torch.diag(torch.tensor([1.0, 2.0])))

    assert sae.encode(torch.tensor([2, 1.5])).tolist() == [2, 0]


@pytest.mark.parametrize("normalization", ["none", "layer_norm", "constant_norm_rescale"])
def test_a_centred_sae_ignores_the_mean_over_coordinates_and_puts_it_back(normalization):
    plain = identity(centred=True, normalization=normalization)
    sae, x = plain.for_model(), torch.tensor([[3.0, -3.0], [-1.0, 1.0]])

    torch.testing.assert_close(sae.encode(x + 5), plain.encode(x))
    torch.testing.assert_close(sae.reconstruct(x + 5), plain.reconstruct(x) + 5)


@pytest.mark.parametrize("normalization", ["none", "layer_norm", "constant_norm_rescale"])
def test_one_unit_of_a_latent_adds_its_direction_times_the_output_scale(normalization):
    sae, x = identity(normalization=normalization), torch.tensor([[3.0, -7.0], [0.0, 0.0]])
    z = sae.encode(x)

    moved = sae.decode(z + torch.tensor([0, 1]), like=x) - sae.decode(z, like=x)

    torch.testing.assert_close(moved, (sae.directions[1] * sae.output_scale(x)).expand(2, 2))


@pytest.mark.parametrize("activation", ["relu", "topk", "jumprelu", "groupmax"])
def test_a_row_that_is_not_finite_never_reads_as_silence(activation):
    sae = identity(activation, 1, threshold=torch.ones(2))

    z = sae.encode(torch.tensor([[math.nan, 1], [-math.inf, 1], [2, 1]]))

    assert z.isnan().tolist() == [[True, True], [True, True], [False, False]]


def test_half_precision_input_is_encoded_in_float32_and_gradients_flow():
    x = torch.tensor([60_000.0, 1.0], dtype=torch.float16, requires_grad=True)

    z = identity(bias=-60_000.0).encode(x)
    z.sum().backward()

    assert z.tolist() == [120_000, 60_001] and x.grad.tolist() == [1, 1]


def test_misuse_is_explained():
    with pytest.raises(InputError, match="takes 2 coordinates"):
        identity().encode(torch.zeros(3))
    with pytest.raises(InputError, match="like=x"):
        identity(normalization="layer_norm").decode(torch.zeros(2))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4), max_size=4), st.sampled_from([0, 1e6]))
def test_unexplained_variance_is_one_ratio_about_the_mean_however_it_is_chunked(cuts, offset):
    x = torch.tensor([[11, 0], [9, 0], [10, 3], [10, -3]]) + offset
    rebuilt = torch.tensor([[10, 0], [10, 0], [10, 3], [10, -3]]) + offset
    unexplained = Unexplained()

    for parts in zip(x.tensor_split(sorted(cuts)), rebuilt.tensor_split(sorted(cuts)), strict=True):
        unexplained.add(*parts)

    assert unexplained.value == pytest.approx(0.1)


def test_with_no_variance_there_is_no_figure():
    unexplained = Unexplained()
    unexplained.add(torch.ones(3, 2), torch.ones(3, 2))

    assert math.isnan(unexplained.value)


def test_a_dictionary_that_knows_only_the_huge_positions_explains_nothing():
    x = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    x[::20, 0] += 100
    sae = identity("jumprelu", threshold=torch.full((2,), 50.0))

    assert Assessor("site", x, has_outliers=False, loss=None).assess(sae, 0).fvu < 0.01
    assert Assessor("site", x, has_outliers=True, loss=None).assess(sae, 0).fvu == pytest.approx(1, abs=0.02)


def test_outliers_are_judged_in_float32_and_never_hide_a_nan():
    x = torch.tensor([[300, 300], [1e3, 1e3], [6e4, 6e4], [math.nan, 0]], dtype=torch.float16)

    assert outliers.ordinary(x, outliers.median_norm(x[:2])).tolist() == [True, True, False, True]
