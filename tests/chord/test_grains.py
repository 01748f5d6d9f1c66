"""Each grain passes where its mechanism is planted and fails where it is not, from freeze to verdict."""

import chord_world as world
import pytest
from chord_world import LATER, N, R, axis, children, plane, run, unmet

TURNED = [plane(angle) for angle in (20, 60, -20, 30, -25, 50, 40)]
PLANE = {"kind": "subspace", "latents": 4, "rank": 2}
CIRCUIT = {"kind": "circuit", "sites": [LATER], "edges": [[0, 1]]}


def outcomes(verdict):
    return [(grain["grain"], grain.get("outcome"), grain["failures"]) for grain in verdict.details["grains"]]


def test_a_planted_latent_passes_and_no_further_grain_is_measured(tmp_path):
    verdict = run(tmp_path, grains=[{"kind": "latent"}, PLANE])

    assert (verdict.outcome, verdict.details["rung"], unmet(verdict)) == ("PASS", 5, {})
    assert outcomes(verdict) == [("latent", "PASS", []), ("subspace", None, [])]
    assert not list(tmp_path.rglob("grain-2-*"))
    assert any("mean-difference direction does as well" in note for note in verdict.notes)


def test_a_plane_that_turns_between_seeds_fails_as_a_latent_and_passes_as_a_subspace(tmp_path):
    verdict = run(tmp_path, planted=TURNED, centre=0.5, grains=[{"kind": "latent"}, PLANE])

    (_, first, failures), second = outcomes(verdict)
    assert first == "FAIL" and "seed-local" in failures
    assert second == ("subspace", "PASS", []) and verdict.outcome == "PASS"


def test_a_step_up_needs_its_frozen_condition(tmp_path):
    verdict = run(tmp_path, planted=TURNED, centre=0.5, grains=[{"kind": "latent"}, PLANE | {"after": ["absorbed"]}])

    assert verdict.outcome == "FAIL" and unmet(verdict)["invariance.geometry"] == "refuted"
    assert outcomes(verdict)[1] == ("subspace", None, [])


def test_a_subspace_whose_second_axis_differs_between_seeds_fails(tmp_path):
    planted = [plane(20, other) for other in (N, N, world.NOISE, N, N, N, N)]

    verdict = run(tmp_path, planted=planted, centre=0.5, grains=[PLANE])

    assert unmet(verdict) == {"invariance.geometry": "refuted"}
    # The planes share one of their two axes.
    assert next(one.value for one in verdict.criteria if one.id == "invariance.geometry") == pytest.approx(
        0.5, abs=0.02
    )


@pytest.mark.parametrize(("wiring", "missed"), [("through V", {}), ("past V", {"invariance.paths": "refuted"})])
def test_a_circuit_passes_only_if_the_effect_runs_through_its_second_node(tmp_path, wiring, missed):
    verdict = run(tmp_path, wiring=wiring, nodes=True, grains=[CIRCUIT])

    assert verdict.outcome == ("FAIL" if missed else "PASS")
    assert missed.items() <= unmet(verdict).items() and verdict.details["rung"] == 5 - len(missed)


@pytest.mark.parametrize(("wider", "outcome"), [(children(), "PASS"), (axis(), "FAIL")])
def test_a_hierarchy_passes_only_if_the_wider_dictionary_splits_the_parent(tmp_path, wider, outcome):
    verdict = run(tmp_path, planted=[*[axis()] * 5, wider, axis()], grains=[{"kind": "hierarchy"}])

    assert verdict.outcome == outcome
    assert unmet(verdict).get("invariance.splitting") == (None if outcome == "PASS" else "refuted")


def test_a_latent_that_the_answer_bypasses_is_a_non_causal_readout(tmp_path):
    verdict = run(tmp_path, wiring="past U")

    assert verdict.outcome == "FAIL" and verdict.details["rung"] == 2
    assert "non-causal readout" in verdict.details["failures"]


def test_a_latent_picked_where_the_rival_agrees_is_a_lexical_association(tmp_path):
    verdict = run(tmp_path, planted=[axis(R)] * 7, unit={"select_on": "agreeing"})

    assert verdict.outcome == "FAIL" and "lexical association" in verdict.details["failures"]
    assert verdict.details["rivals"][0]["opposed"]["mean"] < -0.9


def test_a_latent_that_is_silent_on_half_of_the_clear_cases_is_absorbed(tmp_path):
    verdict = run(tmp_path, planted=[children()] * 7)

    assert unmet(verdict)["convergence.absorption"] == "refuted" and "absorbed" in verdict.details["failures"]


@pytest.mark.parametrize(("wiring", "outcome"), [("through V", "PASS"), ("past U", "FAIL")])
def test_a_claim_that_spans_two_models_must_hold_in_both(tmp_path, wiring, outcome):
    world.save_model(tmp_path / "other", wiring, seed=1)
    sae = world.save_sae(tmp_path / "other-sae", 20, axis())
    other = {"model": {"source": "other"}, "site": world.SITE, "sae": {"source": sae}}

    verdict = run(tmp_path, family={"models": [other]})

    assert verdict.outcome == outcome
    assert verdict.details["failures"] == ([] if outcome == "PASS" else ["label only"])
    assert verdict.details["invariance"]["replicates"][-1]["model"] == "other"
