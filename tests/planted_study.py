"""Studies of a tiny model whose SAE holds latents that truly steer toward known words."""

import itertools
import json

import tiny
import torch

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats import saelens

SITE = "transformer.h.1"
WORDS = "dog", "cat", "horse"  # latents 0, 1 and 2 point at these; all later ones are random
CONTRAST = [" car", " table"]


def save_sae(folder, directions, site):
    """These directions, each faintly active half of the time, then an axis and its opposite to rebuild the input."""
    width, generator = directions.shape[1], torch.Generator().manual_seed(0)
    axes = torch.cat([torch.eye(width), -torch.eye(width)])
    encoder = torch.cat([1e-4 * torch.randn(directions.shape, generator=generator), axes])
    rows = torch.cat([torch.nn.functional.normalize(directions, dim=1), axes])
    zeros, conventions = torch.zeros(len(rows)), Conventions("saelens", "jumprelu", site=site)
    sae = Dictionary(encoder, zeros, rows, torch.zeros(width), conventions, threshold=zeros.clone())
    folder.mkdir()
    for name, content in saelens.write(sae).items():
        (folder / name).write_bytes(content)


def save_weights(root):
    tiny.save(root / "model", layers=2)
    unembedding, ids = tiny.model(layers=2).lm_head.weight.detach(), tiny.tokenizer().encode
    away = unembedding[[ids(word)[0] for word in CONTRAST]].mean(0)
    true = torch.stack([unembedding[ids(f" {word}")[0]] - away for word in WORDS])
    random = torch.randn(200, true.shape[1], generator=torch.Generator().manual_seed(1))
    save_sae(root / "sae", torch.cat([true, random]), SITE)
    return root


def prompts(start, count):
    triples = itertools.product(tiny.WORDS[:12], tiny.WORDS[12:24], tiny.WORDS[24:36])
    return ["The " + " ".join(words) for words in itertools.islice(triples, start, start + 7 * count, 7)]


def write_study(folder, weights, **tables):
    """`tables` add to the study's tables, or replace its other keys."""
    study = {
        "claim": "Planted latents steer toward their words",
        "model": {"source": str(weights / "model")},
        "sae": {"source": str(weights / "sae")},
        "items": {"calibration": prompts(0, 6), "test": prompts(1, 60), "reference": prompts(2, 60)},
        "metric": {"contrast": CONTRAST},
        "steer": {"doses": [0.5]},
        "rule": {"min_effect": 0.8, "max_collateral": 0.5},
    }
    for key, value in tables.items():
        study[key] = study.get(key, {}) | value if isinstance(value, dict) else value
    folder.mkdir(exist_ok=True)
    (folder / "study.toml").write_text("".join(f"{key} = {_toml(value)}\n" for key, value in study.items()))
    return folder


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(part)}" for key, part in value.items() if part is not None) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)
