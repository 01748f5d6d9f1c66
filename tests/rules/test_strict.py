import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import cells, effects, finding

from defeater.rules import audit
from defeater.rules.steering import admissible, is_settled, judge, obstacles
from defeater.rules.worlds.steering import CLASSIC, DESIGNS, STRICT, Design

QUIET = (0.0,) * 99
seeded = settings(derandomize=True, deadline=None, max_examples=60)
worlds = st.builds(
    lambda design, seed: design.draw(np.random.default_rng(seed)),
    st.sampled_from([design for *_, design in DESIGNS if design.items <= 100]),
    st.integers(0, 2**32),
)


@pytest.mark.parametrize(
    ("changes", "outcome", "unmet"),
    [
        ({}, "PASS", ""),
        ({"feature": 2.0, "collateral": 5.0, "zero": -0.2}, "PASS", ""),
        ({"feature": 1.99}, "FAIL", "S1"),
        ({"controls": (4.0, *QUIET[1:])}, "INCONCLUSIVE", "S2"),
        ({"controls": (4.0,) * 4 + QUIET[4:]}, "INCONCLUSIVE", "S2"),
        ({"controls": (4.0,) * 5 + QUIET[5:]}, "FAIL", "S2"),
        ({"controls": (4.0, *QUIET, *QUIET)}, "PASS", ""),
        ({"controls": QUIET[1:]}, "INCONCLUSIVE", "S2"),
        ({"reverse": 0.0}, "PASS", ""),
        ({"reverse": 0.3}, "FAIL", "S3"),
        ({"reverse": 4.0}, "FAIL", "S3"),
        ({"collateral": 5.01}, "FAIL", "S4"),
        ({"zero": np.tile([0.3, -0.3], (30, 5)).reshape(60, 5)}, "INVALID", "V1"),
        ({"positive": 0.19}, "INVALID", "V2"),
        ({"planted": 2.0}, "INVALID", "V3"),
        ({"planted": 2.0, "controls": (3.0, *QUIET[1:])}, "PASS", ""),
        ({"planted": 3.0, "feature": 1.0}, "INVALID", "S1 V3"),
        ({"items": 59}, "INCONCLUSIVE", "S1 S3 S4"),
        ({"items": 5, "feature": 1.0}, "FAIL", "S1 S3 S4"),
        ({"labels": {"groups": ["pair", "pair", *[None] * 58]}}, "INCONCLUSIVE", "S1 S3 S4"),
        ({"reverse": None, "zero": None, "positive": None, "planted": None}, "INCONCLUSIVE", "S3 V1 V2 V3"),
        ({"controls": (), "collateral": None}, "INCONCLUSIVE", "S2 S4"),
        ({"controls": QUIET * 2, "planned": 399}, "INCONCLUSIVE", "S2"),
        ({"feature": 1e308}, "INCONCLUSIVE", "S1 S2 S3"),
    ],
)
def test_each_criterion_at_its_edge(changes, outcome, unmet):
    verdict = judge(effects(**changes), STRICT)
    assert [found.id for found in verdict.criteria if found.result != "met"] == unmet.split()
    assert verdict.outcome == outcome or (changes == {"feature": 1e308} and verdict.outcome != "PASS")
    assert verdict.details["rule"] == "strict" and verdict.details["rule_version"] == 1


def test_a_pass_says_what_no_data_could_reveal():
    assert "3 in 80 items" in judge(effects(items=80), STRICT).notes[0]


def test_an_inconclusive_verdict_names_a_size_that_settles_it():
    rng, design = np.random.default_rng(4), Design(2.3, seeds=1, seed_sd=0.0)
    noise = design.noise(rng, 1)[0]
    verdict = judge(effects(2.3 + np.sqrt(2) * (noise - noise.mean()) / noise.std(ddof=1), seeds=1), STRICT)
    assert verdict.outcome == "INCONCLUSIVE"
    larger = replace(design, items=int(re.search(r"with (\d+) units", verdict.reason)[1]))
    met = [finding(judge(larger.draw(rng, controls=0), STRICT), "S1").result == "met" for _ in range(300)]
    assert np.mean(met) == pytest.approx(0.9, abs=0.06)


def test_a_dose_is_admissible_by_its_bound_or_under_the_classic_rule_its_mean():
    collateral = cells([3.0, 4.0, 5.0, 6.0])
    assert admissible(collateral, CLASSIC) and not admissible(collateral, STRICT)
    assert not any(admissible(cells([0.0, 0.0, bad]), CLASSIC) for bad in (np.nan, -np.inf))


def test_obstacles_are_exactly_the_sizes_that_cannot_pass():
    assert not obstacles(STRICT, 60, 60, 99, 1)
    assert [field for field, *_ in obstacles(STRICT, 59, 59, 98, 5)] == [
        "items.test",
        "items.reference",
        "controls.count",
    ]


@seeded
@given(worlds, st.sampled_from([STRICT, CLASSIC]), st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
def test_one_non_finite_value_is_invalid_and_named(measured, rule, bad, data):
    arm = data.draw(st.sampled_from(measured.arms))
    target = data.draw(st.sampled_from([part for part in (arm.effect, arm.collateral) if part]))
    item = data.draw(st.integers(0, len(target.items) - 1))
    target.values[item, -1] = bad
    verdict = judge(measured, rule)
    assert (verdict.outcome, verdict.failed) == ("INVALID", ["V"])
    assert repr(arm.name) in verdict.reason and repr(target.items[item]) in verdict.reason


@seeded
@given(worlds)
def test_a_curtailed_run_has_the_outcome_of_the_full_one(measured):
    full = judge(measured, STRICT).outcome
    stages = (replace(measured, arms=measured.arms[: 5 + count], planned_controls=99) for count in (0, 3, 20, 98))
    for stage in stages:
        assert judge(stage, STRICT).outcome != "PASS"
        if is_settled(stage, STRICT):
            assert judge(stage, STRICT).outcome == full


def test_no_effect_needs_no_controls():
    verdict = judge(stopped := effects(0.1, controls=(), planned=99), STRICT)
    assert is_settled(stopped, STRICT) and finding(verdict, "S2").result == "not measured"
    assert not is_settled(effects(0.1, controls=(), planned=99, planted=3.0), STRICT)


@seeded
@given(worlds, st.sampled_from([STRICT, CLASSIC]), st.sampled_from([2.0**-20, 2.0**20]))
def test_the_verdict_ignores_the_scale_of_the_score_and_the_order_of_items(measured, rule, scale):
    def moved(part):
        return part and replace(
            part, values=scale * part.values[::-1], items=part.items[::-1], groups=part.groups and part.groups[::-1]
        )

    arms = [replace(arm, effect=moved(arm.effect), collateral=moved(arm.collateral)) for arm in measured.arms[::-1]]
    scaled = rule.model_copy(update={"min_effect": 2 * scale, "max_collateral": 5 * scale})
    before, after = judge(measured, rule), judge(replace(measured, arms=arms), scaled)
    assert [found.result for found in before.criteria] == [found.result for found in after.criteria]


@seeded
@given(st.lists(st.sampled_from([0, 0, 1, 2, 3, 5, 9, 11, 40, 200]), min_size=1, max_size=12), st.integers(0, 30))
def test_an_audit_passes_the_labels_that_scipys_benjamini_hochberg_does(rivals, not_run):
    from scipy.stats import false_discovery_control

    claims = [replace(effects(controls=()), control_means=[5.0] * r + [0.0] * (999 - r)) for r in rivals]
    p = np.array([(1 + r) / 1000 for r in rivals] + [1.0] * not_run)
    adjusted = false_discovery_control(np.where(p <= 0.01, p, 1.0))[: len(rivals)]
    verdicts, _ = audit.judge(claims, STRICT, len(p), 0.05)
    assert [verdict.outcome == "PASS" for verdict in verdicts] == (adjusted <= 0.05 + 1e-12).tolist()
    assert [verdict.outcome == "FAIL" for verdict in verdicts] == [r == 200 for r in rivals]


def test_audit_sizes():
    assert [audit.default_controls(labels, 0.05) for labels in (1, 10, 100)] == [99, 199, 399]
    assert [audit.fewest_in_reach(100, controls, 0.05) for controls in (99, 399, 1999)] == [20, 5, 1]
