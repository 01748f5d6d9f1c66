"""The structure test end to end, on a small network in which the link is planted or is only a common cause."""

import csv
import io
import itertools

import numpy as np
import pytest
import studies
import tiny
import torch

import defeater
from defeater.errors import InputError

A, B = 0, 2  # the coordinates of the two profiles
WORDS = tiny.WORDS[:64]
VARIABLES = {word: (n % 2, n // 2 % 2) for n, word in enumerate(WORDS)}


def save_weights(folder, linked):
    """A word's embedding holds its two variables, and a hidden trait that pushes A. The trait also pushes B: through
    the second block, which reads A, if they are linked, or else in the embedding."""
    model, tokenizer = tiny.model(layers=2, activation_function="relu"), tiny.tokenizer()
    with torch.no_grad():
        for name, weight in model.transformer.named_parameters():
            if "ln_" not in name:
                weight.zero_()
        embedding = model.transformer.wte.weight
        embedding[:, -2:] = torch.tensor([400.0, -400.0])  # keeps the layer norm linear, at 1 / 100
        for n, word in enumerate(WORDS):
            a, b = (2.0 * value - 1 for value in VARIABLES[word])
            trait, noise = [-1.2, 1.2][n // 4 % 2], [-1.0, 1.0][n // 8 % 2]
            row = embedding[tokenizer.encode(f" {word}")[0]]
            row[A], row[B] = a + trait, b + noise + (0 if linked else 0.4 * (a + trait))
        if linked is True:
            mlp = model.transformer.h[1].mlp
            mlp.c_fc.weight[A, :2], mlp.c_proj.weight[:2, B] = torch.tensor([100.0, -100.0]), torch.tensor([0.4, -0.4])
        if linked == "by attention":  # which is even, so each position gets the mean of A over those up to it
            attention = model.transformer.h[1].attn
            attention.c_attn.weight[A, 64], attention.c_proj.weight[0, B] = 100.0, 1.2
            embedding[[tokenizer.encode(f" {word}")[0] for word in WORDS[16:]], A] = 0
            embedding[[tokenizer.encode(f" {word}")[0] for word in WORDS[:16]], B] *= 5
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    studies.save_sae(folder / "sae", torch.cat([torch.eye(32), -torch.eye(32)]), scale=1.0)
    return folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return {
        linked: save_weights(tmp_path_factory.mktemp("weights"), linked) for linked in (True, False, "by attention")
    }


def write(folder, weights, sites=(0, 1), kind="co-occurrence", test_words=WORDS, column="b"):
    for split, openings, words in ("discovery", WORDS[:4], WORDS), ("test", WORDS[4:14], test_words):
        rows = [
            f"The {opening} {word},{'{},{}'.format(*VARIABLES[word])}"
            for opening, word in itertools.product(openings, words)
        ]
        (folder / f"{split}.csv").write_text("\n".join(["prompt,a,b", *rows]))
    (folder / "study.toml").write_text(f"""
        kind = "structure"
        claim = "A brings on B"
        model.source = '{weights / "model"}'
        sae.source = '{weights / "sae"}'
        items = {{ discovery = "discovery.csv", test = "test.csv", reference = {[f"My {word}" for word in WORDS]} }}
        profiles = [
            {{ name = "A", column = "a", site = "transformer.h.{sites[0]}", latents = 2 }},
            {{ name = "B", column = "{column}", site = "transformer.h.{sites[1]}", latents = 2 }},
        ]
        relations = [{{ kind = "{kind}", first = "A", second = "B" }}]
    """)
    return folder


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
