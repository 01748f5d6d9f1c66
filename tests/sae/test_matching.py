import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, sparse

from defeater.errors import InputError
from defeater.rules import matching
from defeater.sae.comparison import match_latents, split_latents
from defeater.sae.dictionary import Conventions, Dictionary


def sparse_codes(rng, rows, width):
    return rng.random((rows, width)) * (rng.random((rows, width)) < 0.2)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30))
def test_one_to_one_matching_reaches_the_hungarian_optimum(seed, count, others):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(count, 6)), rng.normal(size=(others, 6))
    cosines = (a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))).clip(min=0)

    matches = matching.by_geometry(a, b, one_to_one=True)

    paired = matches.ids[matches.ids != matching.UNMATCHED]
    assert len(set(paired)) == len(paired)
    best = cosines[optimize.linear_sum_assignment(cosines, maximize=True)].sum()
    assert matches.similarity.sum() == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("pairs_at_once", [64, 2**23])
def test_activations_match_as_the_full_correlation_table_says(monkeypatch, pairs_at_once):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", pairs_at_once)
    rng = np.random.default_rng(0)
    a, b = sparse_codes(rng, 200, 20), sparse_codes(rng, 200, 30)
    table = np.corrcoef(a.T, b.T)[:20, 20:]

    matches = matching.by_activations(sparse.csr_array(a), b)

    assert (matches.ids == table.argmax(1)).all()
    np.testing.assert_allclose(matches.similarity, table.max(1), atol=1e-12)


def test_dead_and_constant_latents_match_nothing():
    codes = np.array([[0, 0.1, 1], [0, 0.1, 0], [0, 0.1, 2]])

    assert matching.by_activations(codes, codes).ids.tolist() == [-1, -1, 2]
    assert matching.by_geometry(np.array([[0.0, 0], [1, 0]]), np.eye(2)).ids.tolist() == [-1, 0]


def test_principal_cosines_are_scipys_and_a_missing_dimension_counts_against():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 10))

    np.testing.assert_allclose(matching.principal_cosines(a, b), np.cos(linalg.subspace_angles(a.T, b.T))[::-1])
    np.testing.assert_allclose(matching.principal_cosines(a, a[[0, 1, 1]]), [1, 1, 0])


def test_canonical_correlations_see_through_a_change_of_basis():
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(2000, 2))

    np.testing.assert_allclose(matching.canonical_correlations(codes, codes @ [[1, 2], [3, -1]] + 5), [1, 1])
    assert matching.canonical_correlations(codes, rng.normal(size=(2000, 2))).max() < 0.1


def test_a_parent_splits_into_the_latents_inside_it_and_a_dense_latent_takes_none():
    rows = np.arange(100)
    parents = np.c_[rows < 40, rows < 99]
    wider = np.c_[(rows >= 20) & (rows < 30), rows < 20, (rows >= 35) & (rows < 45), rows == 3]

    split, dense = matching.splits(parents, wider)

    assert split.children.tolist() == [1, 0]
    assert split.containment.tolist() == [1, 1] and split.coverage == 0.75
    assert dense.children.tolist() == [] and dense.coverage == 0


def test_a_shuffled_dictionary_is_matched_by_every_route():
    generator = torch.Generator().manual_seed(0)
    rows, order = torch.randn(24, 8, generator=generator), torch.randperm(24, generator=generator)
    turn, x = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0], torch.randn(4, 200, 8, generator=generator)

    def sae(rows):
        rows = torch.nn.functional.normalize(rows)
        return Dictionary(rows, torch.zeros(24), rows, torch.zeros(8), Conventions("test", "topk", 3))

    assert match_latents(sae(rows[order]), sae(rows)).ids.tolist() == order.tolist()
    assert match_latents(sae(rows[order]), sae(rows @ turn), x, x @ turn).ids.tolist() == order.tolist()
    assert [split.children.tolist() for split in split_latents(sae(rows[order]), sae(rows), x)] == order[
        :, None
    ].tolist()


def test_matching_against_65536_latents_holds_no_table_of_all_pairs():
    rng = np.random.default_rng(0)
    others, picks = rng.normal(size=(65_536, 16)).astype(np.float32), rng.permutation(65_536)[:2048]
    tracemalloc.start()

    matches = matching.by_geometry(others[picks], others)

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (matches.ids == picks).all()
    assert peak < 2048 * 65_536 * 4 / 5


def test_unlike_or_broken_input_is_refused():
    with pytest.raises(InputError, match="by activations"):
        matching.by_geometry(np.ones((2, 3)), np.ones((2, 4)))
    with pytest.raises(InputError, match="not finite"):
        matching.by_activations(np.full((3, 2), np.nan), np.ones((3, 2)))
