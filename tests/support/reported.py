"""A small finished study of each kind and outcome, with markup wherever a user or a model can put text."""

import itertools
import json

import chord_world
import planted_study
import structure_world
import studies
import tiny
import torch

import defeater

MARKUP = "\"'></title></svg><img id=x src=x onerror=ran=1><script>ran=1</script>{{7*7}}"
CLASSIC = {"name": "classic", "max_collateral": 9.0}


def _run(folder):
    defeater.freeze(folder)
    defeater.run(folder)
    return folder


def passed(folder, weights):
    return _run(studies.write(folder, weights))


def failed(folder, weights):
    return _run(studies.write(folder, weights, feature={"latents": [128]}, steer={"doses": [0.1], "positions": "all"}))


def no_dose(folder, weights):
    return _run(studies.write(folder, weights, steer={"doses": [5.0]}))


def not_loaded(folder, weights):
    studies.save_sae(folder / "sae", torch.eye(studies.WIDTH).repeat(4, 1), scale=0.0)
    return _run(studies.write(folder, weights, sae={"source": "sae"}))


def not_finite(folder, weights):
    model = tiny.model(tie_word_embeddings=False)
    model.load_state_dict(tiny.model().state_dict())
    model.transformer.wte.weight.data[tiny.tokenizer().encode(" fish")] = torch.nan
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return _run(studies.write(folder, weights, model={"source": "model"}, rule=CLASSIC))


def sampled(folder, weights):
    """Amended after its first verdict, and then explored."""
    test = [f"{n} {MARKUP}" for n in range(4)] + ["x" * 100, "A \u202eright\x1b[31m"]
    study = {
        "claim": f"{MARKUP} {'W' * 200}",
        "feature": {"label": MARKUP, "latents": None, "select": {"words": ["river"]}},
        "items": {"test": test, "discovery": [*studies.SPLITS["discovery"], f"A river {MARKUP}"]},
        "metric": {"kind": "words", "target": ["dog", "the", MARKUP], "contrast": None, "sampling": {"tokens": 8}},
        "controls": {"count": 3},
        "steer": {"doses": [1.0], "seeds": [3, 4]},
    }
    _run(studies.write(folder, weights, rule=CLASSIC, **study))
    defeater.freeze(studies.write(folder, weights, rule=CLASSIC | {"min_effect": 0.4}, **study), amend=MARKUP)
    defeater.run(folder)
    defeater.run_exploratory(folder, ["steer.doses=[0.5]", f"feature.label={MARKUP}"])
    (folder / "explored.jsonl").write_text(looked_at(MARKUP, [MARKUP]))
    return folder


def looked_at(evidence, tokens):
    line = {"time": "now", "site": studies.SITE, "sae": "sae", "evidence": evidence, "latent": 7, "rank": 1}
    return json.dumps(line | {"score": None, "density": 0.1, "tokens": tokens}) + "\n"


def pictures(folder, weights):
    import tiny_pipelines

    tiny_pipelines.save_flat(tiny_pipelines.ddpm(sample_size=8), folder / "model")
    tiny_pipelines.save_classifier(folder / "scorer")
    studies.save_sae(folder / "sae", torch.cat([torch.eye(16), -torch.eye(16)]), scale=1.0, site="mid_block")
    sizes = {"calibration": 2, "test": 7, "reference": 2}
    study = {
        "model": {"kind": "diffusion", "source": "model", "steps": 2, "scheduler": "DDIMScheduler"},
        "sae": {"source": "sae"},
        "items": {split: [f"{split} {n} {MARKUP}" for n in range(size)] for split, size in sizes.items()},
        "metric": {"kind": "image-classifier", "source": "scorer", "target": "ship", "contrast": None},
        "controls": {"count": 3},
        "steer": {"doses": [1.0, 4.0], "seeds": [0, 1]},
    }
    study["items"]["discovery"] = None
    return _run(studies.write(folder, weights, rule=CLASSIC, **study))


def audit(folder, weights):
    claims = [(0, "dog", "dog"), (1, MARKUP, "cat"), (2, "horse", "horse"), (10, "bird", "bird"), (100, "fish", "fish")]
    table = [{"latent": latent, "label": label, "target": [f" {word}"]} for latent, label, word in claims]
    study = {"kind": "audit", "feature": None, "labels": {"table": table}, "metric": {"target": None}}
    return _run(planted_study.write_study(folder, planted_study.save_weights(folder), **study))


def chord(folder, weights):
    rivals = [{"column": "praise", "name": MARKUP, "lexical": True}]
    chord_world.run(folder, rivals=rivals, dossier={"is_not": MARKUP, "grounds": MARKUP})
    return folder


def seed_local(folder, weights):
    """A latent that other seeds do not find, and a second grain that is never reached."""
    planted = [chord_world.plane(angle) for angle in itertools.islice(itertools.cycle((0, 48)), 7)]
    chord_world.run(folder, planted=planted, grains=[{"kind": "latent"}, {"kind": "hierarchy", "after": ["absorbed"]}])
    return folder


def cannot_do(folder, weights):
    chord_world.run(folder, design={"high": " two"})
    return folder


def structure(folder, weights):
    return _run(structure_world.write(folder, structure_world.save_weights(folder, linked=True)))


OUTCOMES = {
    passed: "PASS",
    failed: "FAIL",
    no_dose: "NOT RUN",
    not_loaded: "NOT RUN",
    not_finite: "INVALID",
    sampled: "FAIL",
    pictures: "FAIL",
    audit: "PASS",
    chord: "PASS",
    seed_local: "FAIL",
    cannot_do: "NOT RUN",
    structure: "PASS",
}
