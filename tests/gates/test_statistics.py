import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from defeater.rules.bounds import deal_blocks, jackknife
from defeater.rules.gates.invariance import orthonormal, overlap
from defeater.rules.gates.statistics import Sample, bounded, ranks, share


def test_correlation_and_its_bounds_match_the_plain_jackknife():
    rng = np.random.default_rng(0)
    x = 1e6 + rng.standard_normal(300)
    y = x + rng.standard_normal(300)
    groups = [str(item // 3) for item in range(300)]

    fast = bounded(Sample.whole(300, groups, 7).correlation(x, y))
    plain = jackknife(lambda kept: stats.pearsonr(x[kept], y[kept])[0], deal_blocks(300, groups, 7))

    assert (fast.mean, fast.lower, fast.upper) == pytest.approx((plain.mean, plain.lower, plain.upper))


def test_balanced_weights_equal_repeating_the_rarer_side():
    x, y = np.random.default_rng(1).standard_normal((2, 200))
    rare = np.arange(200) < 50
    sample = Sample.whole(200, None, 0)
    repeated = np.r_[np.tile(np.flatnonzero(rare), 3), np.flatnonzero(~rare)]

    balanced = sample.correlation(x, y, (sample.weights(rare) + sample.weights(~rare)) / 2)

    assert balanced[0] == pytest.approx(stats.pearsonr(x[repeated], y[repeated])[0])


def test_a_constant_score_has_correlation_zero():
    assert not Sample.whole(100, None, 0).correlation(np.full(100, 0.1), np.arange(100.0)).any()


def test_perfect_agreement_on_a_few_groups_bounds_nothing():
    x = np.arange(200.0)
    bound = bounded(Sample.whole(200, [str(item % 19) for item in range(200)], 0).correlation(x, x))
    assert (bound.mean, bound.lower) == (pytest.approx(1), -np.inf)


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=30))
def test_ranks_match_scipy(values):
    assert ranks(np.array(values)).tolist() == stats.rankdata(values).tolist()


def test_a_share_is_less_certain_when_whole_groups_err():
    flags, everything = np.arange(400) < 20, np.ones(400, dtype=bool)
    exact = stats.binomtest(20, 400, alternative="less").proportion_ci(0.99).high

    assert share(flags, everything, None).upper == pytest.approx(exact)
    assert share(flags, everything, [str(item // 20) for item in range(400)]).upper > 2 * exact


def test_overlap_is_the_mean_squared_cosine_of_the_principal_angles():
    plane, angle = np.eye(4)[:2], 0.5
    tilted = np.array([[3.0, 0, 0, 0], [1, np.cos(angle), np.sin(angle), 0]])

    assert overlap(orthonormal(plane), orthonormal(tilted)) == pytest.approx((1 + np.cos(angle) ** 2) / 2)
    assert overlap(orthonormal(plane[:1]), orthonormal(np.eye(4))) == pytest.approx(1 / 4)
    assert overlap(orthonormal(plane), orthonormal(np.zeros((2, 4)))) == 0
