import numpy as np
import pytest
from scipy import stats

from defeater.rules.bounds import deal_blocks, jackknife, mean_bound, share_bound
from defeater.rules.controls import control_pool, draw_bank, draw_controls
from defeater.rules.sizing import Design, Spread

RNG = np.random.default_rng


def test_one_seed_gives_students_interval():
    values = RNG(0).normal(2, 3, 40)
    bound, interval = mean_bound(values), stats.ttest_1samp(values, 0).confidence_interval(0.98)
    assert (bound.lower, bound.upper) == pytest.approx(tuple(interval))


def test_effects_that_vary_only_by_seed_give_students_interval_over_seeds():
    by_seed = RNG(0).normal(2, 3, 5)
    interval = stats.ttest_1samp(by_seed, 0).confidence_interval(0.98)
    assert mean_bound(np.tile(by_seed, (100, 1))).lower == pytest.approx(interval.low)


def test_copies_of_an_item_or_a_seed_add_no_evidence():
    values, copies = RNG(0).normal(size=30), RNG(1).integers(1, 5, 30)
    expected = pytest.approx(vars(mean_bound(values)))
    assert vars(mean_bound(values.repeat(copies), np.arange(30).repeat(copies).tolist())) == expected
    assert vars(mean_bound(np.tile(values[:, None], 5))) == expected


def test_one_unit_settles_nothing():
    bound = mean_bound(np.array([5.0, 5.0]), ["same", "same"])
    assert bound.at_least(0) == bound.at_most(10) == bound.above(0) == "open"


@pytest.mark.parametrize("successes", [0, 1, 17, 44])
def test_share_bounds_are_the_exact_ones(successes):
    bound, interval = share_bound(successes, 44), stats.binomtest(successes, 44).proportion_ci(0.98)
    assert (bound.lower, bound.upper) == pytest.approx(tuple(interval), abs=1e-9)


def test_the_jackknife_of_a_mean_is_students_interval_over_blocks():
    values, blocks = RNG(0).normal(size=200), deal_blocks(200, [n // 2 for n in range(200)], seed=3)
    interval = stats.ttest_1samp([values[blocks == block].mean() for block in range(20)], 0).confidence_interval(0.98)
    assert (blocks[::2] == blocks[1::2]).all()
    assert jackknife(lambda kept: values[kept].mean(), blocks).lower == pytest.approx(interval.low)


def test_the_pool_is_a_factor_of_two_either_way_or_else_the_nearest():
    density = np.array([0.0, 0.5, 0.125, 0.25, 0.1, 0.51, 0.25, 0.01, 0.9])
    assert control_pool(density, 0.25, [3], 3).tolist() == [1, 2, 6]
    assert control_pool(density, 0.01, [7], 2).tolist() == [2, 3, 4, 6]
    assert control_pool(density, 0.0, [], 2).tolist() == [2, 3, 4, 7]  # the rarest; 3 wins its tie with 6
    assert sorted(draw_controls(density, 0.25, [3], 7, seed=0)) == [1, 2, 4, 5, 6, 7, 8]
    assert draw_controls(density, 0.25, [3], 8, seed=0) is None


def test_a_bank_gives_each_latent_a_fair_draw_from_its_own_pool():
    density = np.repeat([0.001, 0.1], 20)
    chosen = np.zeros(40)
    for seed in range(400):
        bank, (rare, twin, common) = draw_bank(density, [0, 1, 39], [[0, 1], [0, 1], [39]], 9, seed)
        assert len(bank) == 18 and rare.tolist() == twin.tolist()
        assert all(20 <= bank[place] < 39 for place in common)
        chosen[np.array(bank)[rare]] += 1 / 400
    assert chosen[2:20] == pytest.approx(0.5, abs=0.1)  # four standard errors
    assert not chosen[:2].any() and not chosen[20:].any()


@pytest.mark.parametrize(("sd", "units"), [(1, 60), (3, 120), (4, 211)])
def test_units_needed_match_the_power_of_a_t_test(sd, units):
    assert Spread(sd**2, 0, 0, 1).design(1.0) == Design(units, 1)
    assert stats.nct.sf(stats.t.ppf(0.99, units - 1), units - 1, np.sqrt(units) / sd) >= 0.895


def test_the_recommended_design_has_its_power_even_when_it_takes_more_seeds():
    def draw(rng, units, seeds):
        return 1 + rng.normal(size=(units, 1)) + rng.normal(0, 0.6, seeds) + rng.normal(size=(units, seeds))

    rng = RNG(0)
    design = Spread(1.2, 0.36, 1.0, measured_seeds=5).design(1.0)
    assert design.seeds > 5
    power = np.mean([mean_bound(draw(rng, design.units, design.seeds)).lower > 0 for _ in range(500)])
    assert 0.82 < power < 0.96
    estimate = Spread.of(draw(rng, 400, 400))
    assert (estimate.units, estimate.seeds, estimate.residual) == pytest.approx((1, 0.36, 1), rel=0.25)
