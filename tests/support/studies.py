"""A small steering study on a tiny random model, with an SAE whose latent 0 is known to favour " dog" over " car"."""

import contextlib
import io
import itertools
import json
import sys
from dataclasses import dataclass
from unittest import mock

import tiny
import torch
from safetensors.torch import save_file

from defeater.cli.app import main

SITE, WIDTH, FRAMES = "transformer.h.2", 32, 4
_SUBJECTS, _VERBS = ["The", "A", "My", "She saw the", "He likes a"], ["saw", "likes", "has", "opened", "read"]
_NOUNS = ["bird", "fish", "cow", "book", "house", "road", "tree", "river", "city"]
PROMPTS = [f"{a} {b} {c} the" for b, c, a in itertools.product(_NOUNS, _VERBS, _SUBJECTS)]
SPLITS = {"calibration": PROMPTS[:8], "test": PROMPTS[8:72], "reference": PROMPTS[72:200], "discovery": PROMPTS[200:]}


def save_weights(folder):
    """`model/` and `sae/`. The SAE holds both signs of four orthonormal bases, so it reconstructs exactly."""
    tiny.save(folder / "model")
    model, tokenizer = tiny.model(), tiny.tokenizer()
    push = torch.zeros(WIDTH, requires_grad=True)
    for prompt in SPLITS["discovery"]:
        contrast(model, tokenizer, prompt, lambda h: h + push).backward()
    drafts = torch.randn(FRAMES, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    drafts[0, :, 0] = push.grad
    rows = torch.linalg.qr(drafts).Q.mT.reshape(-1, WIDTH)
    rows[0] *= (rows[0] @ push.grad).sign()
    save_sae(folder / "sae", torch.cat([rows, -rows]))
    return folder


def save_sae(folder, rows, scale=1 / FRAMES, site="blocks.2.hook_resid_post"):
    folder.mkdir(exist_ok=True)
    width, d = rows.shape
    tensors = {"W_enc": rows.T * scale, "W_dec": rows, "b_enc": torch.zeros(width), "b_dec": torch.zeros(d)}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "sae_weights.safetensors")
    metadata = {"sae_lens_version": "6.0.0", "hook_name": site, "prepend_bos": False}
    (folder / "cfg.json").write_text(
        json.dumps({"architecture": "standard", "d_in": d, "d_sae": width, "metadata": metadata})
    )


def next_token(model, tokenizer, prompt, edit=None):
    """Log-probabilities by one plain forward pass, with `edit` applied to the site's last position."""

    def hook(module, inputs, output):
        return torch.cat([output[:, :-1], edit(output[:, -1:])], dim=1) if edit else output

    with model.get_submodule(SITE).register_forward_hook(hook):
        return model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].log_softmax(-1)


def contrast(model, tokenizer, prompt, edit=None):
    logp = next_token(model, tokenizer, prompt, edit)
    return logp[tokenizer.encode(" dog")[0]] - logp[tokenizer.encode(" car")[0]]


def write(folder, weights, **changes):
    """Each keyword updates a table of study.toml. None removes a table or a key."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, prompts in SPLITS.items():
        (folder / f"{split}.txt").write_text("\n".join(prompts) + "\n")
    study = {
        "kind": "steering",
        "claim": "Latent 0 makes the model say dog",
        "model": {"source": str(weights / "model")},
        "sae": {"source": str(weights / "sae")},
        "feature": {"label": "dog", "latents": [0]},
        "items": {split: f"{split}.txt" for split in SPLITS},
        "metric": {"target": [" dog"], "contrast": [" car"]},
        "steer": {"doses": [0.1, 0.2, 2.0]},
        "rule": {"min_effect": 0.5, "max_collateral": 0.1},
    }
    for key, change in changes.items():
        study[key] = study.get(key, {}) | change if isinstance(change, dict) else change
    (folder / "study.toml").write_text("\n".join(_pairs(study)) + "\n")
    return folder


def _pairs(table):
    return [f"{key} = {_toml(value)}" for key, value in table.items() if value is not None]


def _toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return f"{{ {', '.join(_pairs(value))} }}" if isinstance(value, dict) else json.dumps(value)


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments):
    """The command line, in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    command = mock.patch.object(sys, "argv", ["defeater", *map(str, arguments)])
    with command, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Ran(stop.code or 0, out.buffer.getvalue().decode(), err.getvalue())
