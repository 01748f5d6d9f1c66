"""The structure test, from freezing to verifying."""

import csv
import io
import itertools

import numpy as np
import pytest
import studies
from structure_world import VARIABLES, WORDS, A, B, save_weights, write

import defeater
from defeater.errors import InputError


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return {
        linked: save_weights(tmp_path_factory.mktemp("weights"), linked) for linked in (True, False, "by attention")
    }


def results(verdict):
    return {finding.id: finding.result for finding in verdict.criteria}


def test_a_planted_link_passes_and_verifies(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights[True]))
    verdict = defeater.run(tmp_path)

    assert verdict.outcome == "PASS", verdict.reason
    assert [sorted(profile["latents"]) for profile in verdict.details["profiles"]] == [[A, 32 + A], [B, 32 + B]]
    assert studies.cli("verify", tmp_path, "--recompute", "--json").json["outcome"] == "PASS"
    assert "A brings on B" in studies.cli("run", tmp_path).out

    rows = list(csv.DictReader(io.StringIO(studies.cli("export", tmp_path).out)))
    on, off = (
        [float(r["score"]) > float(r["threshold"]) for r in rows if r["arm"] == arm] for arm in ("A on", "A off")
    )
    assert np.mean(on) - np.mean(off) == pytest.approx(verdict.details["relations"][0]["switched"]["mean"])


def test_a_common_cause_that_nobody_declared_predicts_as_well_and_fails(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights[False]))
    verdict = defeater.run(tmp_path)

    assert (results(verdict)["prediction"], verdict.failed) == ("met", ["intervention"])


def test_a_planted_transition_passes(tmp_path, weights):
    study = write(tmp_path, weights["by attention"], kind="transition") / "study.toml"
    study.write_text(study.read_text().replace('column = "a",', 'column = "a", position = [1],'))
    for split, ends in ("discovery", WORDS[16:32]), ("test", WORDS[32:]):
        rows = [f"The {x} {y},{VARIABLES[x][0]},{VARIABLES[y][1]}" for x, y in itertools.product(WORDS[:16], ends)]
        (tmp_path / f"{split}.csv").write_text("\n".join(["prompt,a,b", *rows]))
    defeater.freeze(tmp_path)
    verdict = defeater.run(tmp_path)

    assert verdict.outcome == "PASS", verdict.reason
    # The second profile sits at its threshold on half of the words, and only there can the first tip it.
    assert verdict.details["relations"][0]["switched"]["mean"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sites": (1, 0)}, "not read downstream"),
        ({"sites": (1, 1)}, "not read downstream"),
        ({"kind": "transition"}, "two positions"),
        ({"test_words": WORDS[:4]}, "40 independent test items"),
        ({"test_words": WORDS[::2]}, "'a' never varies"),
        ({"column": "c"}, "has no 'c'"),
    ],
)
def test_freezing_refuses_what_could_not_be_tested(tmp_path, weights, changes, cause):
    with pytest.raises(InputError, match=cause):
        defeater.freeze(write(tmp_path, weights[True], **changes))
