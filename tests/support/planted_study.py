"""Studies of a tiny model whose SAE holds latents that truly steer toward known words."""

import studies
import tiny
import torch

SITE = "transformer.h.1"
WORDS = "dog", "cat", "horse"  # latents 0, 1 and 2 point at these; all later ones are random
CONTRAST = [" car", " table"]


def save_sae(folder, directions, site):
    """These directions, each faintly active on some inputs, then both signs of each axis to rebuild the input."""
    axes = torch.eye(directions.shape[1])
    rows = torch.cat([torch.nn.functional.normalize(directions, dim=1), axes, -axes])
    studies.save_sae(folder, rows, torch.where(torch.arange(len(rows)) < len(directions), 1e-4, 1.0), site)


def save_weights(root):
    tiny.save(root / "model", layers=2)
    unembedding, ids = tiny.model(layers=2).lm_head.weight.detach(), tiny.tokenizer().encode
    away = unembedding[[ids(word)[0] for word in CONTRAST]].mean(0)
    true = torch.stack([unembedding[ids(f" {word}")[0]] - away for word in WORDS])
    random = torch.randn(200, true.shape[1], generator=torch.Generator().manual_seed(1))
    save_sae(root / "sae", torch.cat([true, random]), SITE)
    return root


def write_study(folder, weights, **tables):
    """As `studies.write`, with thresholds that the planted latents clear and no random one does."""
    usual = {
        "metric": {"contrast": CONTRAST},
        "steer": {"doses": [0.5]},
        "rule": {"min_effect": 0.8, "max_collateral": 0.5},
    }
    merged = {key: usual.get(key, {}) | value if isinstance(value, dict) else value for key, value in tables.items()}
    return studies.write(folder, weights, **usual | merged)
