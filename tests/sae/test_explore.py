"""The SAE here is built by hand on the token embeddings, so that latent n is known to fire on word n alone."""

import json
import sys
import tomllib
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from defeater.backends.language.model import LanguageModel
from defeater.cli.app import app
from defeater.errors import InputError
from defeater.protocols.running.bench import Bench, Equipment
from defeater.protocols.search.exploration import feature_lines
from defeater.protocols.search.selection import choose
from defeater.rules.selection import Moments
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats import saelens
from defeater.sae.observed import Observed
from defeater.study.item import Item
from defeater.study.outline import load_outline
from defeater.study.selection import Selection
from defeater.study.steering import Feature
from defeater.workflows.explore import explore

WORDS = [" dog", " cat", " car", " door", " saw", " likes", " a", " the", " He", " She"]
DOG, CAT, CAR = 0, 1, 2
STUDY = """
[model]
source = "{model}"
[items]
discovery = "discovery.csv"
test = "test.txt"
[metric]
target = " yes"
contrast = " no"
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(scope="module")
def lm(model):
    return LanguageModel.load(model, device="cpu")


@pytest.fixture
def study(tmp_path, model, lm):
    rows = lm.model.transformer.wte.weight.detach()[[ids[0] for ids in lm.tokenize(WORDS)]]
    conventions = Conventions("saelens", "jumprelu", site="hook_embed", view="output")
    readers = rows / rows.square().sum(1, keepdim=True)
    sae = Dictionary(readers, torch.zeros(10), rows, torch.zeros(32), conventions, torch.full((10,), 0.9))
    (tmp_path / "sae").mkdir()
    for name, content in saelens.write(sae).items():
        (tmp_path / "sae" / name).write_bytes(content)
    lines = [
        f"{who}{verb}{article}{noun},{who}{verb}{article} road,{'animal' if noun == ' dog' else 'thing'}"
        for who, verb, article, noun in product(["He", "She"], WORDS[4:6], WORDS[6:8], [" dog", " dog", " car"])
    ]
    lines = [*dict.fromkeys(lines), "My cat went,My road went,animal"]
    (tmp_path / "discovery.csv").write_text("\n".join(["prompt,other,kind", *lines]))
    (tmp_path / "test.txt").write_text("The horse went\n")
    (tmp_path / "study.toml").write_text(STUDY.format(model=model.as_posix()) + '[sae]\nsource = "sae"\n')
    return tmp_path


def logged(study):
    return [json.loads(line) for line in (study / "explored.jsonl").read_text().splitlines()]


def test_words_find_their_latent_with_its_density_and_examples(study):
    found = explore(study, words=["CAT"])

    [best] = found.candidates
    assert (best.latent, best.tokens, best.correlation) == (CAT, ((" cat", 1),), pytest.approx(1))
    assert best.density == 1 / (16 * 3 + 2)
    assert (best.top[0].before, best.top[0].token, best.top[0].after) == ("My", " cat", " went")


def test_a_variable_gives_signed_weights_and_lines_that_a_study_accepts(study):
    found = explore(study, variable="kind", positive="animal", count=2)

    feature = Feature(label="animals", **tomllib.loads(found.paste)["feature"])
    signs = dict(zip(feature.latents, np.sign(feature.weights), strict=True))
    assert signs == {DOG: 1, CAR: -1} and feature.site == "transformer.wte"
    assert {one.latent: one.difference for one in found.candidates} == pytest.approx({DOG: 8 / 9, CAR: -1})


def test_pairs_rank_what_the_items_have_and_their_counterparts_lack(study):
    found = explore(study, pairs="other")

    assert {one.latent: one.difference for one in found.candidates} == pytest.approx({DOG: 8 / 17, CAR: 8 / 17})
    assert all(len(one.top) == 5 and len(one.middle) == 3 for one in found.candidates)


def test_with_no_evidence_latents_are_ranked_by_the_metric(study, lm):
    prompts = [line.split(",")[0] for line in (study / "discovery.csv").read_text().splitlines()[1:]]
    scores = lm.sweep(prompts, "transformer.h.0", torch.zeros(1, 32), answers=[" yes", " no"])[0].diff()[:, 0].neg()

    correlations = {one.latent: one.correlation for one in explore(study).candidates}

    assert correlations[DOG] == pytest.approx(np.corrcoef(scores, [p.endswith("dog") for p in prompts])[0, 1], abs=1e-4)


def test_every_candidate_shown_is_logged_and_the_test_file_is_never_opened(study):
    opened = []
    sys.addaudithook(lambda event, args: event == "open" and str(study) in str(args[0]) and opened.append(str(args[0])))

    explore(study, pairs="other")
    explore(study, latents=[7, 9])

    assert [(line["latent"], line["evidence"]) for line in logged(study)][2:] == [(7, "named"), (9, "named")]
    assert {line["latent"] for line in logged(study)[:2]} == {DOG, CAR}
    assert str(study / "discovery.csv") in opened and str(study / "test.txt") not in opened


def test_a_direction_along_a_token_s_output_row_promotes_that_token(lm):
    from defeater.backends.language.promotion import promoted

    rows = lm.model.lm_head.weight.detach()[[ids[0] for ids in lm.tokenize([" dog", " car"])]]

    tokens = promoted(lm, "transformer.ln_f", rows, ["He saw a", "She likes the"])

    assert [best[0] for best in tokens] == [" dog", " car"]


def test_the_scan_equals_patching_by_hand(study, lm):
    (study / "discovery.csv").write_text("prompt,other\nHe saw a dog near,He saw a car near\n")
    own, other = (torch.tensor(lm.tokenize([f"He saw a {noun} near"])) for noun in ("dog", "car"))
    [donor] = lm.read(other, ["transformer.h.0"])
    (yes,), (no,) = lm.tokenize([" yes", " no"])

    def score(ids, position=None):
        def patch(_, __, output):
            output[:, position] = donor[:, position]

        with torch.no_grad(), lm.model.transformer.h[0].register_forward_hook(patch if position else lambda *_: None):
            logits = lm.model(ids).logits[0, -1]
        return float(logits[yes] - logits[no])

    scan = explore(study, pairs="other", scan=True).scan

    by_hand = [(score(own) - score(own, at)) / (score(own) - score(other)) for at in range(-5, 0)]
    assert scan.shares[0] == pytest.approx(by_hand, abs=1e-3)
    assert scan.shares[1] == pytest.approx([0, 0, 0, 0, 1], abs=1e-3)
    assert scan.tokens == ("He", " saw", " a", " dog", " near")


def test_a_recipe_is_trained_once_and_its_rule_is_what_carries_over(study, model):
    recipe = "[sae.train]\nwidth = 32\nk = 2\nsteps = 20\nbatch = 32\ntokens = 128\n"
    (study / "study.toml").write_text(STUDY.format(model=model.as_posix()) + recipe)

    first, second = (explore(study, words=["dog"], site="h.0") for _ in range(2))

    assert first == second and len(list(study.glob(".explore/*/*/quality.json"))) == 1
    assert tomllib.loads(first.paste) == {"feature": {"site": "transformer.h.0", "select": {"words": ["dog"]}}}


def test_the_command_shows_users_text_as_text(study):
    (study / "discovery.csv").write_text("prompt,other\n[red]\x1b[2J saw a dog,[red]\x1b[2J saw a car\n")

    def printed(*options):
        return CliRunner().invoke(app, ["explore", str(study), *options], catch_exceptions=False).stdout

    shown = printed("--words", "dog,horse")

    assert "[red]\\x1b[2J saw a[ dog]" in shown and "\x1b" not in shown and "latents = [0]" in shown
    assert json.loads(printed("--words", "dog", "--json"))["candidates"][0]["correlation"] == pytest.approx(1)
    assert "transformer.h.1" in printed("--pairs", "other", "--scan")


def test_a_scan_of_pairs_whose_gaps_cancel_is_refused(study):
    pairs = ["He saw a dog,He saw a car", "He saw a car,He saw a dog", "She saw a dog,She saw a cat"]
    (study / "discovery.csv").write_text("\n".join(["prompt,other", *pairs]))

    with pytest.raises(InputError, match="too little to locate"):
        explore(study, pairs="other", scan=True)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        ((), {"words": ["zebra"]}, "none of the words"),
        ((), {"words": ["do"]}, "none of the words"),
        ((), {"words": ["dog"], "count": 9}, "asks for 9"),
        ((), {"variable": "kinds"}, "Did you mean 'kind'"),
        ((), {"variable": "kind"}, "`positive`"),
        ((), {"variable": "kind", "positive": "plant"}, "two or more different"),
        ((), {"words": ["dog"], "pairs": "other"}, "exactly one"),
        ((), {"latents": [10]}, "10 is not one of them"),
        ((), {"scan": True}, "`pairs`"),
        (('"discovery.csv"', '"./test.txt"'), {}, "file of their own"),
        (("[model]", 'kind = "chord"\n[model]'), {}, "Freeze it first"),
    ],
)
def test_bad_input_is_named_and_nothing_is_logged(study, edit, options, message):
    if edit:
        (study / "study.toml").write_text((study / "study.toml").read_text().replace(*edit))

    with pytest.raises(InputError, match=message):
        explore(study, **options)
    assert not (study / "explored.jsonl").exists()


def test_outliers_supply_no_examples_and_a_word_counts_at_its_last_token():
    x = torch.tensor([[1.0, 0], [0, 1], [1, 0], [0, 50], [1, 0]])
    observed = Observed.of([(0, x, [" hip", "po", " and", ".", " hip"])], has_outliers=True)
    sae = Dictionary(torch.eye(2), torch.zeros(2), torch.eye(2), torch.zeros(2), Conventions("test", "relu"))

    [best] = choose(sae, observed, [Item("one", "A hippo and. hip")], Selection(words="hippo"), None).candidates

    assert (best.latent, best.tokens, best.density) == (1, (("po", 1),), 0.25)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 999), st.lists(st.integers(0, 30), max_size=3))
def test_associations_are_least_squares_however_the_rows_are_chunked(seed, cuts):
    rng = np.random.default_rng(seed)
    z, y, moments = np.c_[rng.random((30, 3)), np.full(30, 0.1)], rng.normal(size=30), Moments()

    for parts in zip(np.split(z, sorted(cuts)), np.split(y, sorted(cuts)), strict=True):
        moments.add(*parts)

    association = moments.association()
    np.testing.assert_allclose(association.slope, np.polyfit(y, z, 1)[0], atol=1e-9)
    np.testing.assert_allclose(association.correlation, [*np.corrcoef(y, z[:, :3].T)[0, 1:], 0])


@settings(derandomize=True, max_examples=50)
@given(st.text(min_size=1).filter(str.strip))
def test_pasted_lines_are_toml_for_any_word(word):
    lines = feature_lines("h.0", Selection(words=word))

    assert tomllib.loads(lines)["feature"]["select"] == {"words": [word]}


def test_a_picture_s_latents_compete_over_the_whole_grid_though_a_region_is_read(tmp_path):
    pytest.importorskip("tiny_pipelines").ddpm().save_pretrained(tmp_path / "model")
    study = '[model]\nkind = "diffusion"\nsource = "model"\nsteps = 1\n[sae]\nsource = "sae.pt"\nk = 1\n'
    study += '[items]\ndiscovery = ["a cat", "a dog"]\n[steer]\npositions = { rows = [0, 0] }\n'
    (tmp_path / "study.toml").write_text(study)
    weights = torch.eye(16)
    state = {"encoder.weight": weights, "encoder.bias": weights[0] * 0, "decoder.weight": weights}
    torch.save(state | {"decoder.bias": torch.zeros(16)}, tmp_path / "sae.pt")

    found = explore(tmp_path, words=["cat"], site="mid_block")

    outline = load_outline(tmp_path)
    bench = Bench.pinning(outline, tmp_path, Equipment("cpu"))
    traces = bench.backend.trace(outline.split("discovery", tmp_path), [found.site], "all")
    grids = bench.sae.encode(torch.stack([trace.activations[0] for trace in traces]))
    cat, dog = grids[:, : round(grids.shape[1] ** 0.5)].mean(1)
    assert found.candidates[0].difference == pytest.approx(float((cat - dog).max()), abs=1e-5)
    assert not found.promoted and found.candidates[0].top[0].before.startswith("a ")
