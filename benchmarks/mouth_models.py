"""Random weights in the shapes of SDXL-Turbo and CLIP ViT-H/14, saved as the hub holds them."""

from pathlib import Path

import torch

from tests import tiny_pipelines as build

UNET = {
    "sample_size": 64,
    "block_out_channels": (320, 640, 1280),
    "attention_head_dim": (5, 10, 20),
    "transformer_layers_per_block": (1, 2, 10),
    "addition_time_embed_dim": 256,
}
VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 1024}


def _tower(width: int, layers: int, heads: int, **settings) -> dict:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return shape | {"num_attention_heads": heads, "hidden_act": "gelu"} | settings


def save(folder: Path, device: str, full_size: bool) -> None:
    """Writes `model` and `scorer`. The small ones keep the site's 16 x 16 grid, in pictures of 128 x 128."""
    if not full_size:
        build.save_half(build.sdxl(build.UNET | {"sample_size": 64}), folder / "model")
        build.save_clip(folder / "scorer")
        return
    words = {"vocab_size": 49408}
    with torch.device(device):
        first, second = _tower(768, 12, 12, hidden_act="quick_gelu", **words), _tower(1280, 32, 20, **words)
        build.save_half(build.sdxl(UNET, VAE, first, second, gain=1), folder / "model")
        vision = _tower(1280, 32, 16, image_size=224, patch_size=14)
        build.save_clip(folder / "scorer", _tower(1024, 24, 16, **words), vision, projection=1024)
