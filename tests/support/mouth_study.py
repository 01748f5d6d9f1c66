"""The sdxl-mouth template, pointed at stand-ins for its model, SAE and scorer."""

import re

import tiny_pipelines as tiny
import torch

import defeater
from defeater.backends.diffusion import open_backend
from defeater.backends.interface import Resources
from defeater.sae.dictionary import Conventions
from defeater.sae.learner import Learner
from defeater.study.load import parse_study, read_toml
from defeater.study.sae import Recipe

SAE_FILE = "SDXL-Turbo-SAE-ldown_blocks.2.attentions.1.pt"


def save_tiny_weights(folder):
    """The site keeps its 16 x 16 grid, in pictures of 64 x 64. Attention on finer grids would take all the time."""
    unet = tiny.UNET | {
        "sample_size": 64,
        "block_out_channels": (4, 4, 16),
        "norm_num_groups": 2,
        "down_block_types": ("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("UpBlock2D",) * 3,
    }
    vae = tiny.VAE | {"block_out_channels": (4,), "norm_num_groups": 2, "mid_block_add_attention": False}
    tiny.save_half(tiny.sdxl(unet, vae), folder / "model")
    tiny.save_clip(folder / "scorer")


def start(weights, side, device="cpu"):
    """A study beside the folders `model`, `scorer` and `sae`. A CPU draws its own noise, and is slow in float16."""
    folder = defeater.init(weights / "study", "sdxl-mouth")
    text = re.sub(r"(?m)^revision = .*\n", "", (folder / "study.toml").read_text())
    for owner, name in (("stabilityai", "model"), ("Goodfire", "sae"), ("laion", "scorer")):
        text = re.sub(f'"{owner}/.*"', f'"../{name}"', text)
    text = text.replace("= 512", f"= {side}")
    if device == "cpu":
        text = text.replace('"cuda"', '"cpu"').replace('"float16"', '"float32"')
    (folder / "study.toml").write_text(text)
    return folder


def fit_sae(folder, device="cpu", view="", steps=600, batch=2048):
    """Fit 10,240 latents to the site's activations on the reference prompts, and save them in Goodfire's layout."""
    study = parse_study(read_toml(folder / "study.toml"))
    backend = open_backend(study.model, Resources({study.model.source: folder / study.model.source}, device))
    traces = backend.trace(study.read_items(folder)["reference"], [study.feature.site + view], "all", study.steer.seeds)
    rows = torch.cat([trace.activations[0] for trace in traces])
    recipe = Recipe(architecture="batchtopk", width=10240, k=10, steps=steps, batch=batch)
    learner, draws = Learner.start(recipe, rows[::4]), torch.Generator().manual_seed(0)
    learner.move(rows.device)
    for _ in range(steps):
        learner.step(rows[torch.randint(len(rows), (batch,), generator=draws)])

    sae = learner.dictionary(Conventions("fitted", "batchtopk")).to("cpu")
    tensors = {
        "encoder.weight": sae.encoder,
        "encoder.bias": sae.encoder_bias - sae.encoder @ sae.decoder_bias,
        "decoder.weight": sae.directions.T.contiguous(),
        "decoder.bias": sae.decoder_bias,
    }
    (folder.parent / "sae").mkdir()
    torch.save(tensors, folder.parent / "sae" / SAE_FILE)
