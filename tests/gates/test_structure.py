from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from defeater.rules.structure import gains, judge
from defeater.rules.worlds.structure import Pair


def drawn(pair, **changes):
    structure = pair.draw(np.random.default_rng(0))
    return replace(structure, relations=[replace(structure.relations[0], **changes)])


def results(structure):
    return {finding.id: finding.result for finding in judge(structure).criteria}


def test_beta_is_the_difference_that_the_first_state_makes():
    beta, gain = gains(drawn(Pair(0.8, "nothing", items=40_000)).relations[0])
    difference = expit(0.8) - expit(-0.8)

    assert beta == pytest.approx(difference, abs=0.015)  # three standard errors
    assert gain.mean() == pytest.approx(difference**2 / 4 - 0.01 / 4, abs=0.003)


def test_an_undeclared_nuisance_predicts_but_fails_under_intervention():
    hidden = drawn(Pair(follow="the nuisance", nuisance_declared=False, items=4000))

    assert (results(hidden)["prediction"], results(hidden)["intervention"]) == ("met", "refuted")
    assert judge(hidden).details["preferred"] == "independent"


def test_a_relation_that_was_never_switched_cannot_win():
    assert judge(drawn(Pair(1.5))).details["preferred"] == "coordinated"
    assert judge(drawn(Pair(1.5), switched=None)).outcome == "INCONCLUSIVE"
    assert judge(replace(drawn(Pair(1.5)), relations=[])).outcome == "INCONCLUSIVE"


def test_every_relation_must_hold():
    linked = drawn(Pair(1.5))
    unlinked = replace(drawn(Pair()).relations[0], name="another")
    assert judge(replace(linked, relations=[*linked.relations, unlinked])).outcome == "FAIL"


def test_profiles_that_only_repeat_their_labels_tie_and_the_simpler_account_wins():
    relation = drawn(Pair()).relations[0]
    splits = {}
    for split in ("discovery", "test"):
        label = np.array([cell[0] == "1" for cell in getattr(relation, split).cells])
        splits[split] = replace(getattr(relation, split), first=label, second=label)

    assert results(drawn(Pair(), switched=np.ones(900), **splits))["prediction"] != "met"


def test_new_combinations_of_labels_count_for_neither_account():
    relation = drawn(Pair(1.5)).relations[0]
    assert not gains(replace(relation, test=replace(relation.test, cells=["new"] * 900)))[1].any()


def test_a_profile_that_misses_its_variable_fails_and_a_nan_is_invalid():
    linked = drawn(Pair(1.5))
    unrelated = replace(linked.profiles[0], variable=np.arange(900.0))

    assert judge(replace(linked, profiles=[unrelated])).failed == ["profiles"]
    assert judge(drawn(Pair(1.5), cosine=np.nan)).outcome == "INVALID"
