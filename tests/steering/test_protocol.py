"""The whole steering study on a tiny model, against plain forward passes."""

import csv
import io
import json

import numpy as np
import pytest
import studies
import tiny
import torch
from safetensors.torch import load_file
from studies import SITE, SPLITS, cli, write

import defeater
from defeater.errors import ChangedError, InputError
from defeater.record.record import Record

CLASSIC = {"name": "classic"}


@pytest.fixture(scope="module")
def plain(weights):
    return Plain(weights)


class Plain:
    def __init__(self, weights):
        self.model, self.tokenizer = tiny.model().requires_grad_(False), tiny.tokenizer()
        self.rows = load_file(weights / "sae" / "sae_weights.safetensors")["W_dec"]
        self.norm = float(np.median(self.activations(SPLITS["calibration"]).norm(dim=1)))

    def activations(self, prompts):
        seen = []
        with self.model.get_submodule(SITE).register_forward_hook(lambda m, i, output: seen.append(output[0, 1:])):
            for prompt in prompts:
                self.model(torch.tensor([self.tokenizer.encode(prompt)]))
        return torch.cat(seen)

    def effects(self, edit, prompts=SPLITS["test"]):
        def score(prompt, edit):
            return float(studies.contrast(self.model, self.tokenizer, prompt, edit))

        return [score(prompt, edit) - score(prompt, None) for prompt in prompts]

    def divergence(self, edit, prompts):
        pairs = ([studies.next_token(self.model, self.tokenizer, p, e) for e in (None, edit)] for p in prompts)
        return [float((before.exp() * (before - after)).sum()) for before, after in pairs]


def conclude(folder, **options):
    defeater.freeze(folder)
    return defeater.run(folder, **options)


def exported(folder, arm, column="effect"):
    rows = csv.DictReader(io.StringIO(cli("export", folder).out))
    return [float(row[column]) for row in rows if row["arm"] == arm and row[column]]


def test_the_planted_feature_passes_every_strict_criterion(finished):
    ran = cli("run", finished, "--json")

    assert (ran.code, ran.json["outcome"], ran.json["failed"]) == (0, "PASS", [])
    assert [c["id"] for c in ran.json["criteria"] if c["result"] == "met"] == ["S1", "S2", "S3", "S4", "V1", "V2", "V3"]


def test_effects_and_collateral_are_those_of_plain_forward_passes(finished, plain):
    sealed = Record(finished).sealed().choices
    push = sealed["dose"] * plain.norm * plain.rows
    [control] = sealed["controls"][7]

    assert exported(finished, "feature") == pytest.approx(plain.effects(lambda h: h + push[0]), abs=1e-4)
    assert exported(finished, "reverse") == pytest.approx(plain.effects(lambda h: h - push[0]), abs=1e-4)
    assert exported(finished, f"control-{control}") == pytest.approx(
        plain.effects(lambda h: h + push[control]), abs=1e-4
    )
    assert exported(finished, "zero") == pytest.approx([0] * 64, abs=1e-5)
    held_out_half = SPLITS["reference"][1::2]
    assert exported(finished, "feature", "collateral") == pytest.approx(
        plain.divergence(lambda h: h + push[0], held_out_half), abs=1e-4
    )


def test_the_dose_is_the_strongest_within_the_collateral_limit(finished, plain):
    def at(dose):
        return lambda h: h + dose * plain.norm * plain.rows[0]

    effect = {dose: np.mean(plain.effects(at(dose), SPLITS["calibration"])) for dose in (0.1, 0.2, 2.0)}
    assert effect[0.1] < effect[0.2] < effect[2.0]
    assert np.mean(plain.divergence(at(2.0), SPLITS["reference"][::2])) > 0.1

    assert Record(finished).sealed().choices["dose"] == 0.2


def test_controls_fire_about_as_often_as_the_feature(finished, plain):
    density = (plain.activations(SPLITS["reference"]) @ plain.rows.T > 0).double().mean(0).numpy()
    controls = np.ravel(Record(finished).sealed().choices["controls"])

    assert Record(finished).read("unit")["density"] == pytest.approx(density, abs=2e-3)
    assert len(set(controls) - {0}) == 99
    assert ((density[controls] >= density[0] / 2 - 2e-3) & (density[controls] <= 2 * density[0] + 2e-3)).all()


def test_no_held_out_prompt_reaches_the_model_before_the_seal(tmp_path, weights):
    folder = write(
        tmp_path, weights, feature={"latents": None, "select": {"words": ["city"]}}, rule={"max_collateral": 9}
    )
    defeater.freeze(folder)
    model, tokenizer, early = tiny.model(), tiny.tokenizer(), set()
    only_held_out = {tokenizer.encode(" fish")[0]}
    assert not any("fish" in prompt for split in ("calibration", "reference", "discovery") for prompt in SPLITS[split])

    def watch(module, inputs):
        tokens = set(inputs[0].flatten().tolist())
        (late if Record(folder).has("seal") else early).update(tokens)

    late = set()
    model.transformer.wte.register_forward_pre_hook(watch)
    defeater.run(folder, model=(model, tokenizer))

    assert early and not early & only_held_out
    assert only_held_out <= late


@pytest.mark.parametrize("rule", ["strict", "classic"])
@pytest.mark.parametrize(("latent", "code"), [(0, 0), (128, 10)])
def test_judge_on_the_export_gives_the_verdict_of_the_run(tmp_path, weights, rule, latent, code):
    steer = {"positions": "all"}  # here a refuted strict study stops early
    folder = write(tmp_path / "study", weights, feature={"latents": [latent]}, rule={"name": rule}, steer=steer)
    defeater.freeze(folder)
    ran = cli("run", folder, "--json")
    (tmp_path / "table.csv").write_text(cli("export", folder).out)

    judged = cli("judge", tmp_path / "table.csv", "--json")

    assert ran.code == judged.code == code
    assert (judged.json["failed"], judged.json["criteria"]) == (ran.json["failed"], ran.json["criteria"])


def test_stopping_early_changes_no_outcome(tmp_path, weights):
    changes = {"feature": {"latents": [128]}, "steer": {"positions": "all"}}
    short = conclude(write(tmp_path / "short", weights, **changes))
    full = conclude(write(tmp_path / "full", weights, **changes, controls={"curtail": False}))

    assert short.outcome == full.outcome == "FAIL"
    assert len(short.details["arm_effects"]) < len(full.details["arm_effects"]) == 104


def test_an_ablation_removes_the_latent_alone_and_its_controls_are_as_large(tmp_path, weights, plain):
    [latent, *_] = np.flatnonzero((plain.activations(SPLITS["test"]) @ plain.rows.T > 0).float().mean(0) > 0.8)
    steer, rule = {"edit": "ablate", "doses": None}, CLASSIC | {"max_collateral": 9.0}
    folder = write(tmp_path, weights, feature={"latents": [int(latent)]}, steer=steer, rule=rule)
    conclude(folder)
    [control] = Record(folder).sealed().choices["controls"][0]

    def removing(along):
        return lambda h: h - (h @ plain.rows[latent] / 4).relu()[..., None] * plain.rows[along]

    assert exported(folder, "feature") == pytest.approx(plain.effects(removing(latent)), abs=1e-4)
    assert exported(folder, f"control-{control}") == pytest.approx(plain.effects(removing(control)), abs=1e-4)


def test_a_clamp_sets_the_latent_to_the_dose(tmp_path, weights, plain):
    folder = write(tmp_path, weights, steer={"edit": "clamp", "doses": [0.2]}, rule=CLASSIC)
    conclude(folder)

    def clamp(h):
        return h + (0.2 * plain.norm - (h @ plain.rows[0] / 4).relu())[..., None] * plain.rows[0]

    assert exported(folder, "feature") == pytest.approx(plain.effects(clamp), abs=1e-4)


def test_several_latents_are_one_direction(tmp_path, weights, plain):
    feature = {"latents": [0, 40], "weights": [2.0, -1.0]}
    folder = write(tmp_path, weights, feature=feature, steer={"doses": [0.1]}, rule=CLASSIC)
    conclude(folder)
    push = 0.1 * plain.norm * torch.nn.functional.normalize(2 * plain.rows[0] - plain.rows[40], dim=0)

    assert exported(folder, "feature") == pytest.approx(plain.effects(lambda h: h + push), abs=1e-4)


def test_a_raw_vector_needs_no_sae(tmp_path, weights, plain, finished):
    folder = write(tmp_path / "raw", weights, sae=None, feature={"latents": None, "vector": "v.npy", "site": SITE})
    np.save(folder / "v.npy", 7 * plain.rows[0].numpy())

    assert conclude(folder).outcome == "PASS"
    assert exported(folder, "feature") == pytest.approx(exported(finished, "feature"), abs=1e-4)


def test_a_recipe_is_trained_into_the_record(tmp_path, weights):
    recipe = {"width": 128, "k": 16, "steps": 150, "batch": 128, "tokens": 1024, "context": 16}
    feature = {"latents": None, "select": {"words": ["river", "city"]}, "site": SITE}
    folder = write(tmp_path, weights, sae={"source": None, "train": recipe}, feature=feature, rule=CLASSIC)

    verdict = conclude(folder)

    [trained] = folder.glob("record/1/saes/**/sae_weights.safetensors")
    assert defeater.load_sae(trained.parent).width == 128
    assert verdict.details["feature"]["top_tokens"][0][0] in (" river", " city")
    assert defeater.verify(folder, recompute=True).verdict.outcome == verdict.outcome


def test_answers_and_strata_may_come_with_each_item(tmp_path, weights, plain):
    folder = write(tmp_path, weights, items={"test": "test.csv"}, steer={"doses": [0.2]}, rule=CLASSIC)
    sides = [(" dog", " car", "usual"), (" car", " dog", "swapped")]
    rows = [",".join([prompt, *sides[n >= 60]]) for n, prompt in enumerate(SPLITS["test"])]
    (folder / "test.csv").write_text("\n".join(["prompt,target,contrast,stratum", *rows]))

    verdict = conclude(folder)

    expected = np.array(plain.effects(lambda h: h + 0.2 * plain.norm * plain.rows[0])) * ([1] * 60 + [-1] * 4)
    assert exported(folder, "feature") == pytest.approx(expected, abs=1e-4)
    assert verdict.failed == ["P4"]


def test_an_sae_that_does_not_reconstruct_is_not_run(tmp_path, weights, plain):
    folder = write(tmp_path, weights, sae={"source": "poor"})
    studies.save_sae(folder / "poor", plain.rows, scale=0.02)
    defeater.freeze(folder)

    ran = cli("run", folder)

    assert ran.code == 13 and "NOT LOADED" in ran.out
    assert not Record(folder).has("test") and cli("verify", folder).code == 0


@pytest.mark.parametrize("changes", [{"steer": {"doses": [5.0]}}, {"controls": {"count": 300}}])
def test_without_a_gentle_dose_or_enough_controls_nothing_is_run(tmp_path, weights, changes):
    assert conclude(write(tmp_path, weights, **changes)).outcome == "NOT RUN"
    assert not Record(tmp_path).has("test")


def test_a_dose_lost_to_rounding_is_never_tested(tmp_path, weights):
    folder = write(tmp_path, weights, model={"dtype": "bfloat16"}, steer={"doses": [0.0005]}, rule=CLASSIC)

    verdict = conclude(folder)

    assert verdict.outcome == "NOT RUN" and "rounding" in verdict.reason


@pytest.mark.parametrize(("word", "where"), [(" fish", "test-"), (" bird", "not finite")])
def test_a_nan_gives_neither_pass_nor_fail(tmp_path, weights, word, where):
    model = tiny.model(tie_word_embeddings=False)
    model.load_state_dict(tiny.model().state_dict())
    model.transformer.wte.weight.data[tiny.tokenizer().encode(word)] = torch.nan
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")

    verdict = conclude(write(tmp_path, weights, model={"source": "model"}))

    assert (verdict.outcome, verdict.failed) == ("INVALID", ["V"])
    assert where in verdict.reason and cli("verify", tmp_path).code == 0


SAMPLING = {"tokens": 4}
SMALL = {
    "rule": CLASSIC | {"max_collateral": 9.0},
    "controls": {"count": 3},
    "steer": {"doses": [1.0], "seeds": [3, 4]},
}


def test_a_word_list_scores_the_very_text_on_record(tmp_path, weights):
    words = ["dog", "cat", "horse", "the", "red", "old"]
    metric = {"kind": "words", "target": words, "contrast": None, "sampling": {"tokens": 12}}
    verdict = conclude(write(tmp_path, weights, metric=metric, **SMALL))
    chunk = Record(tmp_path).read("test-1.0")

    said = np.array([[[any(f" {w} " in f"{t} " for w in words) for t in ts] for ts in arm] for arm in chunk["exhibit"]])
    assert said.any() and (chunk["score"][said] == 1).all() and (chunk["score"] == 0).any()
    assert len(verdict.details["per_seed"]["effect"]) == 2
    assert verdict.details["continuations"][0]["steered"] == chunk["exhibit"][1][0][0]


def test_a_scoring_function_runs_only_when_handed_over(tmp_path, weights):
    metric = {"kind": "function", "name": "scorer.py:length", "target": None, "contrast": None, "sampling": SAMPLING}
    folder = write(tmp_path, weights, metric=metric, **SMALL)
    witness = tmp_path / "executed"
    code = f"open({str(witness)!r}, 'w').close()\ndef length(prompts, texts): return [len(text) for text in texts]\n"
    (folder / "scorer.py").write_text(code)
    defeater.freeze(folder)

    with pytest.raises(InputError, match="--scorer"):
        defeater.run(folder)
    with pytest.raises(ChangedError, match=r"is not scorer\.py:length"):
        defeater.run(folder, scorer=lambda prompts, texts: [0.0] * len(texts))
    assert cli("verify", folder).code == 4 and not witness.exists()

    assert cli("run", folder, "--scorer", "scorer.py:length").code in (0, 10, 12)
    chunk = Record(folder).read("test-1.0")
    assert chunk["score"].tolist() == np.char.str_len(chunk["exhibit"]).tolist()


def test_a_loaded_model_must_be_the_frozen_one(tmp_path, weights, finished):
    folder = write(tmp_path / "loaded", weights)
    defeater.freeze(folder)

    with pytest.raises(ChangedError, match="not the frozen one"):
        defeater.run(folder, model=defeater.LanguageModel(tiny.model(seed=1), tiny.tokenizer()))
    defeater.run(folder, model=defeater.LanguageModel(tiny.model().train(), tiny.tokenizer()))

    assert exported(folder, "feature") == pytest.approx(exported(finished, "feature"), abs=1e-5)


def test_an_exploratory_run_is_labelled_and_leaves_the_verdict_alone(finished):
    before = studies.snapshot(finished)

    ran = cli("run", finished, "--explore", "feature.latents=[128]", "--explore", "rule.name=classic")

    assert ran.code == 10 and "EXPLORATORY FAIL" in ran.out
    assert before.items() < studies.snapshot(finished).items()
    assert cli("verify", finished, "--json").json["outcome"] == "PASS"
    [receipt] = finished.glob("exploratory/*/receipt.json")
    assert json.loads(receipt.read_text())["verdict"]["preregistered"] is False
    assert cli("verify", receipt.parent).code == 0


def test_nothing_is_explored_on_held_out_items_before_the_verdict(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights))

    assert cli("run", tmp_path, "--explore", "steer.doses=[0.3]").code == 2


def test_control_codes_and_markup_in_a_claim_stay_text(tmp_path, weights):
    defeater.freeze(write(tmp_path, weights, claim="[red]x[/] \x1b[2J :dog:", rule=CLASSIC))

    assert "[red]x[/] \\x1b[2J :dog:" in cli("run", tmp_path).out
