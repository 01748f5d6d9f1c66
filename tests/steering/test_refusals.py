"""Bad input is refused at the freeze, with file, field, cause and fix, and the folder is left as it was."""

import pytest
import studies
import torch
from studies import SPLITS, cli, snapshot, write

BAD = {
    "unknown key": ({"steer": {"dosses": [0.1]}}, "steer.dosses", "Did you mean 'doses'"),
    "unknown kind": ({"kind": "steer"}, "kind", "Did you mean 'steering'"),
    "missing key": ({"rule": {"min_effect": None}}, "rule.min_effect", "missing"),
    "text for a number": ({"rule": {"min_effect": "one"}}, "rule.min_effect", "number"),
    "negative dose": ({"steer": {"doses": [0.1, -1]}}, "steer.doses[1]", "greater than 0"),
    "unknown positions": ({"steer": {"positions": "final"}}, "steer.positions", "'last'"),
    "two features": ({"feature": {"select": {"words": ["a"]}}}, "feature", "exactly one"),
    "unused word": ({"feature": {"latents": None, "select": {"words": ["yak"]}}}, "feature.select", "yak"),
    "wrong site": ({"feature": {"site": "transformer.h.9"}}, "feature.site", "transformer.h"),
    "sae of another width": ({"feature": {"site": "transformer.h.2.mlp.c_fc"}}, "sae.source", "32"),
    "latent out of range": ({"feature": {"latents": [256]}}, "feature.latents", "0 to 255"),
    "no sae": ({"sae": None}, "sae", "[sae"),
    "no model": ({"model": {"source": "./nowhere/at/all"}}, "model.source", "no file or folder"),
    "no item file": ({"items": {"test": "tests.txt"}}, "items.test", "tests.txt"),
    "empty prompt": ({"items": {"calibration": ["The dog", " "]}}, "items.calibration[1]", "empty"),
    "long prompt": (
        {"items": {"calibration": ["The dog", "The" + " dog" * 200]}},
        "items.calibration",
        "calibration-2",
    ),
    "overlap": ({"items": {"calibration": ["The dog", SPLITS["test"][5].upper() + " "]}}, "items.test", "overlap"),
    "copies": ({"items": {"calibration": ["The dog", "the  dog"]}}, "items.calibration[1]", "repeats"),
    "too few items": ({"items": {"test": SPLITS["test"][:59]}}, "items.test", "at least 60"),
    "too few references": ({"items": {"reference": SPLITS["reference"][:100]}}, "items.reference", "twice"),
    "too few controls": ({"controls": {"count": 20}}, "controls.count", "at least 99"),
    "seeds of nothing random": ({"steer": {"seeds": [0, 1]}}, "steer.seeds", "copies"),
    "collateral that cannot move": ({"steer": {"collateral": "loss"}}, "steer.collateral", "loss"),
    "no answers": ({"metric": None}, "", "target"),
}


@pytest.mark.parametrize(("changes", "field", "words"), BAD.values(), ids=BAD)
def test_a_bad_study_is_refused(tmp_path, weights, changes, field, words):
    before = snapshot(write(tmp_path, weights, **changes))

    ran = cli("freeze", tmp_path)

    assert ran.code == 2 and not ran.out
    cause, fix = ran.err.strip().splitlines()[-2:]
    assert f"study.toml: {field}" in cause and words in cause + fix
    assert snapshot(tmp_path) == before and not (tmp_path / "record").exists()


def test_a_latent_with_no_direction_is_refused(tmp_path, weights):
    write(tmp_path, weights, sae={"source": "sae"})
    studies.save_sae(tmp_path / "sae", torch.eye(32).index_fill(0, torch.tensor(0), 0))

    assert "latent 0 is zero" in cli("freeze", tmp_path).err


def test_likely_slips_are_pointed_out_before_the_freeze(tmp_path, weights):
    ran = cli("freeze", write(tmp_path, weights, metric={"target": ["dog"]}))

    assert ran.code == 0 and "warning" in ran.err and "space" in ran.err


def test_prompts_longer_than_the_saes_training_rows_are_pointed_out(tmp_path, weights):
    write(tmp_path, weights, sae={"source": None, "train": {"context": 4}}, feature={"site": studies.SITE})

    assert "6 tokens, and the SAE is trained on rows of 4" in cli("freeze", tmp_path).err


@pytest.mark.parametrize("command", ["run", "verify", "export"])
def test_a_study_must_be_frozen_first(tmp_path, weights, command):
    before = snapshot(write(tmp_path, weights))

    ran = cli(command, tmp_path)

    assert ran.code == 2 and "defeater freeze" in ran.err and snapshot(tmp_path) == before


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "test.txt").write_text("mine")

    assert cli("init", tmp_path).code == 2
    assert snapshot(tmp_path) == {"test.txt": b"mine"}
