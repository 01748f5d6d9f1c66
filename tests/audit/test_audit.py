import csv
import io
import json
import shutil

import numpy as np
import planted_study
import pytest
import tiny
import torch
from planted_study import CONTRAST, SITE, write_study
from studies import SPLITS, cli, snapshot

import defeater
from defeater.backends.language.engine import Engine
from defeater.errors import ChangedError, InputError
from defeater.record.record import Record
from defeater.workflows.export import export
from defeater.workflows.judge import judge

TABLE = "latent,label\n0,dog\n1,references to a cat\n2,horse\n0,fish\n" + "".join(f"{n},bird\n" for n in range(10, 24))


def audit(folder, weights, table=TABLE, **tables):
    usual = {"kind": "audit", "feature": None, "labels": {"source": "labels.csv"}, "controls": {"count": 149}}
    tables = usual | tables | {"metric": {"target": None} | tables.get("metric", {})}
    (write_study(folder, weights, **tables) / "labels.csv").write_text(table)
    return folder


def ran(folder):
    defeater.freeze(folder)
    return defeater.run(folder)


def outcomes(verdict):
    return {row["id"]: row["outcome"] for row in verdict.details["labels"]}


@pytest.fixture(scope="module")
def finished(weights, tmp_path_factory):
    folder = audit(tmp_path_factory.mktemp("audit"), weights)
    return folder, ran(folder)


def test_the_planted_labels_survive_and_no_other(finished):
    folder, verdict = finished
    passed = [id for id, outcome in outcomes(verdict).items() if outcome == "PASS"]
    assert (verdict.outcome, passed) == ("PASS", ["latent-0", "latent-1", "latent-2"])
    assert verdict.details["level"] == pytest.approx(3 * 0.05 / 18)
    assert defeater.verify(folder, recompute=True).verdict == verdict
    shown = cli("run", folder)
    assert shown.code == 0 and "3 of 18 labels survive" in shown.out and "0 of 149" in shown.out


def test_exported_effects_equal_plain_hooks(finished, weights):
    export(finished[0], stream := io.StringIO())
    rows = [row for row in csv.DictReader(io.StringIO(stream.getvalue())) if row["item"] == "test-8"]
    model, tokenizer, sae = tiny.model(layers=2), tiny.tokenizer(), defeater.load_sae(weights / "sae")
    size = 0.5 * Record(finished[0]).read("load")["norm"]

    def score(vector):
        def edit(module, inputs, output):
            output[:, -1] += vector

        with torch.no_grad(), model.get_submodule(SITE).register_forward_hook(edit):
            logp = model(torch.tensor([tokenizer.encode(SPLITS["test"][7])])).logits[0, -1].log_softmax(-1)
        return float(logp[tokenizer.encode(" cat")[0]] - logp[[tokenizer.encode(word)[0] for word in CONTRAST]].mean())

    cat = {row["arm"]: float(row["effect"]) for row in rows if row["claim"] == "latent-1"}
    pushes = {arm: sae.directions[int(arm.split("-")[1])] for arm in cat if arm.startswith("control")}
    assert len(pushes) == 149 and "control-1" not in pushes
    for arm, direction in (pushes | {"feature": sae.directions[1], "reverse": -sae.directions[1]}).items():
        assert cat[arm] == pytest.approx(score(size * direction) - score(0), abs=1e-4)


def test_one_claims_rows_are_a_steering_table(finished, tmp_path):
    export(finished[0], stream := io.StringIO())
    header, *lines = stream.getvalue().splitlines()
    for claim in "latent-2", "latent-0-2":
        (table := tmp_path / "one.csv").write_text(
            "\n".join([header, *(x for x in lines if x.startswith(f"{claim},"))])
        )
        assert judge(table).outcome == outcomes(finished[1])[claim]
    table.write_text("\n".join([header, *lines[:1000]]))
    with pytest.raises(InputError, match="several claims"):
        judge(table)


def test_stopping_early_changes_no_outcome(finished, weights, tmp_path):
    full = ran(audit(tmp_path, weights, controls={"count": 149, "curtail": False}))
    assert outcomes(full) == outcomes(finished[1])
    assert {row["controls"] for row in full.details["labels"]} == {149}
    assert sum(row["controls"] == 0 for row in finished[1].details["labels"]) >= 10
    assert full.details["bank"] < 2 * 149


def test_a_label_that_passes_alone_is_open_among_many_false_ones(weights, tmp_path):
    verdict = ran(audit(tmp_path, weights, TABLE.replace("1,references to a cat\n2,horse\n", "")))
    assert verdict.outcome == outcomes(verdict)["latent-0"] == "INCONCLUSIVE"
    assert "319 controls" in verdict.criteria[0].note


def test_a_stopped_audit_resumes_and_a_changed_one_does_not_verify(finished, weights, tmp_path, monkeypatch):
    measure, calls = Engine.measure, iter(range(10**6))

    def stop_in_the_bank(self, items, arms, *rest):
        if arms[0].name.startswith("control") and next(calls) == 3:
            raise KeyboardInterrupt
        return measure(self, items, arms, *rest)

    monkeypatch.setattr(Engine, "measure", stop_in_the_bank)
    with pytest.raises(KeyboardInterrupt):
        ran(audit(tmp_path, weights))
    assert defeater.run(tmp_path).criteria == finished[1].criteria
    (tmp_path / "labels.csv").write_text(TABLE.replace("fish", "cow"))
    with pytest.raises(ChangedError, match=r"labels\.csv"):
        defeater.verify(tmp_path)


def test_a_control_that_is_not_finite_is_named(weights, tmp_path, monkeypatch):
    measure = Engine.measure

    def spoil(self, items, arms, *rest):
        results = measure(self, items, arms, *rest)
        if arms[0].name.startswith("control") and items[0].id == "test-1":
            results[0][:, 0] = np.nan
        return results

    monkeypatch.setattr(Engine, "measure", spoil)
    verdict = ran(audit(tmp_path, weights, "latent,label\n0,dog\n"))
    assert (
        verdict.outcome == "INVALID"
        and "'control-" in verdict.criteria[0].note
        and "test-1" in verdict.criteria[0].note
    )


def test_the_dose_is_the_strongest_within_the_collateral_limit(weights, tmp_path):
    three = "latent,label\n0,dog\n1,cat\n2,horse\n"
    assert ran(audit(tmp_path / "a", weights, three, steer={"doses": [0.1, 0.5, 8.0]})).details["dose"] == 0.5
    assert ran(audit(tmp_path / "b", weights, three, steer={"doses": [8.0]})).outcome == "NOT RUN"


def test_too_few_live_latents_is_not_run(weights, tmp_path):
    assert ran(audit(tmp_path, weights, controls={"count": 999})).outcome == "NOT RUN"
    assert not Record(tmp_path).has("test")


@pytest.mark.parametrize(
    ("row", "tables", "message"),
    [
        ("9999,dog", {}, r"labels.csv: line 20: .*9999 is not one of them"),
        ("5,related to the", {}, "labels.csv: line 20: .*no word to score"),
        ("2,Mentions of horse", {}, "line 20: it repeats the claim of labels.csv, line 4"),
        ("5,car and table", {}, "line 20: .*both a target and a contrast"),
        (f"5,{'x' * 200}", {}, "labels.csv: line 20"),
        ("", {"labels": {"source": "labels.csv", "latents": [0, 7]}}, "no row labels latent 7"),
        ("", {"steer": {"edit": "clamp"}}, "steer.edit"),
        ("", {"rule": {"name": "classic"}}, "rule.name"),
        ("", {"metric": {"kind": "function", "name": "f", "contrast": None}}, "metric.kind"),
        ("", {"items": {"test": SPLITS["test"][:59]}}, "items.test"),
        ("", {"items": {"calibration": [{"prompt": "The cow", "target": " dog"}]}}, "answers of its own"),
    ],
)
def test_freeze_names_the_bad_row_and_writes_nothing(weights, tmp_path, row, tables, message):
    before = snapshot(audit(tmp_path, weights, f"{TABLE}{row}\n", **tables))
    with pytest.raises(InputError, match=message):
        defeater.freeze(tmp_path)
    assert snapshot(tmp_path) == before


def test_suggested_labels_are_the_words_that_latents_fire_on_hardest(weights, tmp_path):
    texts = [f"He {first} {word}" for word in ("dog", "river", "book") for first in tiny.WORDS[:10]]
    labels = {"suggest": {"count": 3, "agreement": 0.9}}
    verdict = ran(audit(tmp_path, weights, labels=labels, items={"discovery": texts}))
    model, sae = defeater.LanguageModel.load(weights / "model"), defeater.load_sae(weights / "sae")
    ids = torch.tensor(model.tokenize(texts))
    latents = sae.encode(model.read(ids, [SITE])[0][:, 1:]).flatten(0, 1)
    assert len(verdict.details["labels"]) == 3
    for row in verdict.details["labels"]:
        top = model.tokenizer.batch_decode(ids[:, 1:].flatten()[latents[:, row["latent"]].topk(10).indices, None])
        assert sorted(top) == sorted(row["top_tokens"]) and sum(token in row["target"] for token in top) >= 9


def test_the_template_runs_on_another_model(weights, tmp_path):
    assert cli("init", tmp_path, "--template", "audit").code == 0
    text = (tmp_path / "study.toml").read_text()
    for old, new in [
        ('"distilbert/distilgpt2"', json.dumps(str(weights / "model"))),
        ("transformer.h.2", "transformer.h.0"),
        ("width = 2048", "width = 256"),
        ("steps = 600", "steps = 60"),
        ("tokens = 32768", "tokens = 2048"),
        ("{ count = 100 }", "{ count = 2, tokens = 2048, agreement = 0.1 }"),
    ]:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "study.toml").write_text(text)
    verdict = ran(tmp_path)
    assert len(verdict.criteria) == 2 and defeater.verify(tmp_path).verdict == verdict


def test_pictures_are_audited_by_the_same_protocol(tmp_path):
    pipelines = pytest.importorskip("tiny_pipelines")
    pipelines.stable_diffusion().save_pretrained(tmp_path / "model")
    planted_study.save_sae(
        tmp_path / "sae", torch.randn(120, 16, generator=torch.Generator().manual_seed(0)), "mid_block"
    )
    tables = {
        "model": {"kind": "diffusion", "steps": 1},
        "metric": {"kind": "clip", "source": str(pipelines.save_clip(tmp_path / "clip")), "contrast": "a photo"},
        "items": {"calibration": SPLITS["calibration"][:2], "reference": SPLITS["reference"][:4]},
        "steer": {"seeds": [0]},
        "rule": {"min_effect": 50.0, "max_collateral": 50.0, "tolerance": 0.01},
    }
    verdict = ran(audit(tmp_path / "study", tmp_path, "latent,label\n0,a smile\n1,a hug\n", controls={}, **tables))
    assert [(row["target"], row["failed"][0], row["controls"]) for row in verdict.details["labels"]] == [
        (["a smile"], "S1", 0),
        (["a hug"], "S1", 0),
    ]
    shutil.rmtree(tmp_path / "model")
    assert defeater.verify(tmp_path / "study").verdict == verdict
