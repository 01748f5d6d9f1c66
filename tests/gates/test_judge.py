import json
from dataclasses import replace

import numpy as np
import pytest

from defeater.rules.gates.design import Design, min_items, obstacles
from defeater.rules.gates.evidence import Attempt
from defeater.rules.gates.judge import judge, next_grain
from defeater.rules.gates.wording import with_term
from defeater.rules.worlds.chord import Planted
from defeater.study.gates import Thresholds


def planted(grain="latent", **faults):
    return Planted(grain, **faults).draw(np.random.default_rng(0))


def changed(evidence, gate, **fields):
    attempt = evidence.attempts[0]
    return replace(evidence, attempts=[replace(attempt, **{gate: replace(getattr(attempt, gate), **fields)})])


def with_rival(evidence, **fields):
    return changed(
        evidence, "discrimination", rivals=[replace(evidence.attempts[0].discrimination.rivals[0], **fields)]
    )


def checks(verdict, result):
    return {finding.id for finding in verdict.criteria if finding.result == result and "." in finding.id}


SOUND = planted()
UNIT = SOUND.attempts[0]


@pytest.mark.parametrize("grain", ["latent", "subspace", "circuit", "hierarchy"])
def test_a_sound_unit_reaches_the_top_rung(grain):
    verdict = judge(planted(grain, items=900))

    assert (verdict.outcome, verdict.details["rung"]) == ("PASS", 5)
    assert {finding.result for finding in verdict.criteria} == {"met"}
    assert json.loads(json.dumps(verdict.as_json(), allow_nan=False))["decision"] == "bounded mapping permitted"


@pytest.mark.parametrize(
    ("evidence", "refuted", "failure", "rung"),
    [
        (replace(SOUND, claim=replace(SOUND.claim, frozen_first=False)), "translation.dossier", "never targeted", 1),
        (planted(irrelevant_score=1.5), "convergence.mentions", "lexical association", 1),
        (with_rival(SOUND, cosine=-0.9), "discrimination.direction", "unresolved bundle", 2),
        (with_rival(SOUND, effect=-UNIT.discrimination.effect), "discrimination.effect", "unresolved bundle", 2),
        (planted(lost=0.0), "intervention.ablation", "non-causal readout", 3),
        (planted(restored=0.2), "intervention.restoration", "non-causal readout", 3),
        (planted(before_cue=-0.5), "intervention.before", "forced", 3),
        (planted(from_cue=0.0), "intervention.patch", "non-causal readout", 3),
        (planted(answer_mass=0.4), "intervention.damage", "forced", 3),
        (planted(reconstruction=3.0), "intervention.damage", "forced", 3),
        (planted(dose_curve=(-0.5, -1.0, 1.0, 2.0, 3.0)), "intervention.doses", "forced", 3),
        (planted(other_ordering=0.3), "invariance.ordering", "label only", 4),
        (planted(other_effect=0.2), "invariance.effect", "label only", 4),
        (planted(drift=0.3), "invariance.geometry", "seed-local", 4),
        (planted("subspace", spare_rank=2), "invariance.geometry", "seed-local", 4),
        (planted("circuit", through_node=0.0), "invariance.paths", "label only", 4),
        (planted("circuit", node_repeats=0.0), "invariance.ordering", "seed-local", 4),
        (planted("hierarchy", child_given_parent=0.5), "invariance.nesting", "label only", 4),
        (planted("hierarchy", parent_given_child=0.5), "invariance.nesting", "label only", 4),
        (planted("hierarchy", first_child=0.97, items=900), "invariance.splitting", "label only", 4),
    ],
)
def test_one_fault_refutes_one_check_and_names_its_type(evidence, refuted, failure, rung):
    verdict = judge(evidence)

    assert (verdict.outcome, verdict.failed) == ("FAIL", [refuted.split(".")[0]])
    assert checks(verdict, "refuted") == {refuted}
    assert (verdict.details["failures"], verdict.details["rung"]) == ([failure], rung)


def test_a_unit_that_follows_the_rival_is_a_lexical_association_and_noise_is_not():
    follower = changed(SOUND, "discrimination", score=UNIT.discrimination.rivals[0].values)
    noise = changed(SOUND, "discrimination", score=np.random.default_rng(5).standard_normal(400))

    assert judge(follower).details["failures"] == ["lexical association"]
    assert judge(noise).details["failures"] == ["method-specific"]


def test_silence_on_clear_cases_is_absorption():
    score = np.maximum(UNIT.convergence.score, 0) * (np.arange(400) % 4 > 0)
    assert "convergence.absorption" in checks(judge(changed(SOUND, "convergence", score=score)), "refuted")


def test_the_worst_domain_decides():
    assert checks(judge(planted(second_domain=0.0, items=2000)), "refuted") >= {"convergence.facets"}


REPLICATES = UNIT.invariance.replicates
GATES = ("convergence", "discrimination", "intervention", "invariance")


@pytest.mark.parametrize(
    "evidence",
    [
        *(replace(SOUND, attempts=[replace(UNIT, **{gate: None})]) for gate in GATES),
        changed(SOUND, "convergence", indicators=dict(list(UNIT.convergence.indicators.items())[:2])),
        changed(SOUND, "convergence", facets={"domain": UNIT.convergence.facets["domain"]}),
        changed(SOUND, "convergence", mentions=None),
        changed(SOUND, "discrimination", rivals=[]),
        changed(SOUND, "discrimination", effect=None),
        with_rival(SOUND, opposed=np.zeros(400, dtype=bool)),
        with_rival(SOUND, cosine=None),
        *(changed(SOUND, "intervention", **{part: None}) for part in ("steering", "ablation", "doses")),
        changed(SOUND, "intervention", ablation=replace(UNIT.intervention.ablation, restored=None)),
        changed(SOUND, "intervention", steering=replace(UNIT.intervention.steering, control_means=())),
        changed(SOUND, "intervention", patches=UNIT.intervention.patches[1:]),
        changed(SOUND, "intervention", patches=UNIT.intervention.patches[:2]),
        changed(SOUND, "intervention", baselines={}),
        *(changed(SOUND, "invariance", replicates=REPLICATES[:n] + REPLICATES[n + 1 :]) for n in (1, 5, 6)),
        changed(SOUND, "invariance", replicates=[REPLICATES[0]] * 5 + REPLICATES[5:]),
        replace(SOUND, claim=replace(SOUND.claim, models=["another family"])),
        *(replace(SOUND, attempts=[replace(UNIT, grain=grain)]) for grain in ("circuit", "hierarchy")),
        replace(SOUND, attempts=[replace(planted("subspace").attempts[0], grain="latent")]),
    ],
)
def test_what_was_not_measured_never_passes(evidence):
    verdict = judge(evidence)

    assert verdict.outcome == "INCONCLUSIVE"
    assert checks(verdict, "not measured")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_a_number_is_named_and_gives_neither_pass_nor_fail(bad):
    spoilt = np.r_[bad, np.ones(399)]
    arms = UNIT.intervention.steering.arms
    arms = [*arms[:-1], replace(arms[-1], effect=replace(arms[-1].effect, values=spoilt[:, None]))]
    places = {
        "behaviour": replace(SOUND, behaviour=replace(SOUND.behaviour, margin=spoilt)),
        "cosine": with_rival(SOUND, cosine=bad),
        "probe": changed(SOUND, "intervention", baselines={"probe": spoilt}),
        "zero": changed(SOUND, "intervention", steering=replace(UNIT.intervention.steering, arms=arms)),
        "replicates 0 effect": changed(SOUND, "invariance", replicates=[replace(REPLICATES[0], effect=spoilt)]),
    }
    for place, evidence in places.items():
        verdict = judge(evidence)
        assert (verdict.outcome, verdict.details["rung"], next_grain(evidence)) == ("INVALID", 0, None)
        assert place in verdict.reason


def test_a_model_that_follows_the_rival_is_not_run():
    evidence = planted(accuracy_opposed=0.3)
    verdict = judge(evidence)

    assert (verdict.outcome, verdict.details["gates"], next_grain(evidence)) == ("NOT RUN", [], None)
    assert "does not do this task" in verdict.reason
    assert judge(replace(SOUND, behaviour=None)).outcome == "NOT RUN"


def test_an_unstable_latent_allows_the_subspace():
    unstable, plane = planted(drift=0.3).attempts[0], planted("subspace").attempts[0]

    def study(*attempts):
        return replace(SOUND, attempts=attempts)

    assert next_grain(study(Attempt("latent"), Attempt("subspace"))) == 0
    assert next_grain(study(unstable, Attempt("subspace"))) == 1
    assert judge(study(unstable, Attempt("subspace"))).outcome == "INCONCLUSIVE"
    assert next_grain(study(unstable, plane, Attempt("circuit"))) is None
    verdict = judge(study(unstable, plane))
    assert (verdict.outcome, verdict.details["grain"]) == ("PASS", "subspace")
    assert [grain["failures"] for grain in verdict.details["grains"]] == [["seed-local"], []]


def test_a_grain_measured_against_the_frozen_condition_does_not_count():
    idle, plane = planted(lost=0.0, drift=0.3).attempts[0], planted("subspace").attempts[0]
    allowed = replace(plane, after=("seed-local", "non-causal readout"))

    assert judge(replace(SOUND, attempts=[idle, plane])).outcome == "FAIL"
    assert judge(replace(SOUND, attempts=[idle, allowed])).outcome == "PASS"


def test_only_a_pass_names_the_term():
    passed, failed = (with_term(judge(evidence), "karuṇā") for evidence in (SOUND, planted(drift=0.3)))

    assert passed.details["sentence"].endswith("stated account of karuṇā.")
    for named in ("the planted task", "layer 8 and layer 9", "seeds 0, 1, 2, 3 and 4", "against wording", "karuṇā"):
        assert named in passed.reason
    assert "karuṇā" not in str(failed.as_json())
    assert failed.reason.startswith("Mapping withheld: a seed-local decomposition")


def test_it_says_when_a_mean_difference_does_as_well():
    matched = changed(SOUND, "intervention", baselines=UNIT.intervention.baselines | {"mean difference": np.ones(400)})

    assert judge(matched).outcome == "PASS"
    assert any("mean-difference" in note for note in judge(matched).notes)
    assert not any("mean-difference" in note for note in judge(SOUND).notes)


def test_damage_is_located_and_doses_beyond_it_are_not_judged():
    curve = UNIT.intervention.doses
    early = replace(curve, answer_mass=np.array([0.8, 0.9, 0.9, 0.1, 0.9]), collateral=0 * curve.collateral)
    early = replace(early, reconstruction=np.ones(5))

    assert judge(SOUND).details["damage_starts"] == {"below": None, "above": 0.4}
    verdict = judge(changed(SOUND, "intervention", doses=early))
    assert (verdict.outcome, verdict.details["damage_starts"]["above"]) == ("PASS", 0.2)


def test_a_threshold_that_the_study_set_travels_with_the_verdict():
    verdict = judge(replace(planted(drift=0.2), thresholds=Thresholds(geometry=0.1)))

    assert verdict.outcome == "PASS"
    assert any("geometry 0.1 (default 0.7)" in note for note in verdict.notes)


def test_the_least_number_of_items_is_where_absorption_can_first_be_met():
    def absorption(items):
        return next(f for f in judge(planted(items=items)).criteria if f.id == "convergence.absorption")

    least = min_items(Thresholds())
    assert (least, absorption(least).result, absorption(least - 1).result) == (176, "met", "open")


def test_each_shortfall_of_a_design_is_named():
    facets = {"domain": {"a": 20, "b": 20}, "paraphrase": {"1": 20, "2": 20}}
    least = Design(176, 60, 3, {"wording": (20, 20)}, facets, (20, 20), 2, 99, 60, 5, 2, 2)
    shortfalls = [{key: value - 1} for key, value in vars(least).items() if isinstance(value, int)]
    shortfalls += [{"opposed": {}}, {"opposed": {"wording": (20, 19)}}, {"mentions": (20, 0)}]
    shortfalls += [{"facets": facets | {"domain": levels}} for levels in ({"a": 40}, {"a": 21, "b": 19})]

    assert obstacles(least, Thresholds()) == []
    for shortfall in shortfalls:
        assert len(obstacles(replace(least, **shortfall), Thresholds())) == 1, shortfall
