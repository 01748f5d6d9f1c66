import json
import subprocess
import sys

import numpy as np
import pytest

from defeater.errors import InputError
from defeater.rules.gates.classic import THRESHOLDS
from defeater.rules.worlds.gates import WORLDS
from defeater.workflows.lab import lab

# The classic lab's reference results, as means over 900 seeds.
REFERENCE = [
    [0.77, 0.72, 0.77, 0.28, 0.97],
    [0.44, 0.40, 0.44, 0.21, 0.63],
    [0.77, 0.72, 0.77, 0.35, 0.97],
    [0.70, 0.65, -0.74, 0.01, 0.99],
]


def test_the_classic_lab_gives_its_reference_results():
    draws = np.array([[[r[key] for key in THRESHOLDS] for r in lab("classic", seed)["results"]] for seed in range(100)])

    # Three standard errors, and the reference's rounding.
    assert (np.abs(draws.mean(axis=0) - REFERENCE) <= 3 * draws.std(axis=0) / 10 + 0.006).all()


def test_the_moral_word_latent_fails_where_it_should():
    assert lab("classic")["results"][3]["failed_gates"] == ["translation", "counterfactual", "intervention"]
    assert "lexical association" in lab("strict")["results"][3]["failures"]


def test_the_strict_lab_lists_what_it_has_nothing_for_and_measures_the_rest():
    results = {finding["id"]: finding["result"] for finding in lab()["results"][2]["criteria"]}

    assert set(results.values()) == {"met", "not applicable"}
    assert results["intervention.before"] == results["invariance.reach"] == "not applicable"
    assert results["discrimination.effect"] == "met"


@pytest.mark.parametrize("options", [{"rule": "strikt"}, {"n": 199}, {"n": 10**9}, {"seed": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        lab(**options)


@pytest.mark.parametrize("rule", ["classic", "strict"])
def test_the_command_prints_both_forms_without_torch(rule):
    program = "import sys; sys.modules['torch'] = None; from defeater.cli.app import main; main()"
    command = [sys.executable, "-c", program, "lab", "--rule", rule, "--n", "300"]

    assert json.loads(subprocess.check_output([*command, "--json"])) == lab(rule, n=300)
    assert b"moral-word latent: mapping withheld" in subprocess.check_output(command)


@pytest.mark.parametrize("world", WORLDS, ids=lambda world: world.name)
def test_planted_worlds_come_out_as_they_were_planted(world):
    passes = sum(world.trial(np.random.default_rng(seed))["strict"] == "PASS" for seed in range(10))

    if world.truth != "true":
        assert passes == 0
    else:
        assert passes >= (2 if world.name in ("co-occurrence, 300 items", "weak co-occurrence") else 7)
