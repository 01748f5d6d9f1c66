import itertools

import numpy as np
import pytest
from planted import effects, finding

from defeater.errors import InputError
from defeater.rules.steering import is_settled, judge, obstacles
from defeater.study.rule import Rule

RULE = Rule(name="classic", min_effect=2.0, max_collateral=5.0)
CONTROLS = (0.0,) * 20


def claim(feature=4.0, controls=CONTROLS, **changes):
    return effects(feature, controls, **{"items": 20, "reverse": None, "zero": None, "positive": None} | changes)


@pytest.mark.parametrize(
    ("changes", "outcome", "failed"),
    [
        ({}, "PASS", []),
        ({"feature": 2.0, "collateral": 5.0}, "PASS", []),
        ({"feature": 2 - 1e-9}, "FAIL", ["P1"]),
        ({"controls": (4.0, *CONTROLS)}, "FAIL", ["P2"]),
        ({"controls": (-9.0, *CONTROLS)}, "PASS", []),
        ({"feature": np.tile([5, 5, 5, 5, 0.9], (20, 1))}, "FAIL", ["P4"]),
        ({"feature": np.tile([5, 5, 5, 5, 1.0], (20, 1))}, "PASS", []),
        ({"collateral": 5.1}, "FAIL", ["P5"]),
        ({"collateral": -50.0}, "PASS", []),
        ({"feature": 0.0}, "FAIL", ["P1", "P2", "P3", "P4"]),
        ({"planted": 9.0}, "INVALID", ["V"]),
        ({"planted": 9.0, "feature": 1.5}, "INVALID", ["P1", "V"]),
        ({"planted": np.nan, "feature": 1.5}, "INVALID", ["V"]),
    ],
)
def test_each_criterion_at_its_edge(changes, outcome, failed):
    verdict = judge(claim(**changes), RULE)
    assert (verdict.outcome, verdict.failed) == (outcome, failed)


def test_equality_holds_where_the_mean_rounds_down():
    assert np.full(60, 0.1).mean() < 0.1
    rule = Rule(name="classic", min_effect=0.1, max_collateral=5.0)
    assert finding(judge(claim(0.1, items=12), rule), "P1").result == "met"


def test_p_and_the_passing_shuffles_match_enumeration():
    values = np.array([9.0, 7.5, 8.25, 6.0, 10.0, 7.0, 8.5, 9.5, -1.0, -6.5])
    control = np.array([9.0, 9, 9, 9, 9, 9, 9, 9, 9, -90])
    signs = np.array(list(itertools.product([1, -1], repeat=10)))
    means = signs @ values / 10
    p = (means[None] >= means[:, None] - 1e-9).mean(axis=1)
    share = np.mean((p < 0.01) & (means > signs @ control / 10))
    verdicts = [
        judge(claim(values, [control], items=10, seeds=1), RULE.model_copy(update={"seed": seed})) for seed in range(20)
    ]
    findings = [finding(verdict, "P3") for verdict in verdicts]
    passing = [int(found.note.split("and ")[1].split()[0]) for found in findings]
    assert np.mean([found.value for found in findings]) == pytest.approx(p[0], abs=0.001)  # 4 standard errors
    assert np.mean(passing) == pytest.approx(1000 * share, abs=1.6)


def test_an_effect_far_above_the_minimum_can_fail_the_shuffles_by_luck():
    values = np.random.default_rng(0).normal(8, 1, 40)
    rules = [RULE.model_copy(update={"seed": seed}) for seed in range(40)]
    failed = [judge(claim(values, items=40, seeds=1), rule).failed for rule in rules]
    assert set(map(tuple, failed)) == {(), ("P3",)}


def test_p_is_right_across_blocks_of_cells():
    values = np.random.default_rng(0).normal(size=(300, 4))
    values += 1.645 * np.sqrt((values**2).sum()) / values.size - values.mean()
    assert finding(judge(claim(values, items=300, seeds=4), RULE), "P3").value == pytest.approx(0.05, abs=0.008)


def test_strata_stand_in_for_seeds():
    values, strata = [5.0] * 16 + [0.5] * 4, ["pets"] * 16 + ["farm"] * 4
    assert finding(judge(claim(values, seeds=1), RULE), "P4").result == "met"
    found = finding(judge(claim(values, seeds=1, labels={"strata": strata}), RULE), "P4")
    assert (found.result, found.value) == ("refuted", 0.5) and "farm" in found.note


def test_it_is_never_curtailed_and_needs_its_arms():
    assert not is_settled(claim(0.0), RULE)
    for changes in {"planted": None}, {"controls": ()}, {"collateral": None}, {"planned": 99}:
        with pytest.raises(InputError):
            judge(claim(**changes), RULE)


def test_six_cells_can_never_pass():
    assert judge(claim(items=6, seeds=1), RULE).failed == ["P3"]
    assert obstacles(RULE, 6, 1, 20, 1) and not obstacles(RULE, 7, 1, 20, 1)
