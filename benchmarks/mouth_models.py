"""Random weights in the shapes of SDXL-Turbo and CLIP ViT-H/14, saved as the hub holds them."""

from pathlib import Path

import tiny_pipelines as build
import torch

UNET = {
    "sample_size": 64,
    "block_out_channels": (320, 640, 1280),
    "attention_head_dim": (5, 10, 20),
    "transformer_layers_per_block": (1, 2, 10),
    "addition_time_embed_dim": 256,
}
VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 1024}


def save_full_weights(folder: Path, device: str) -> None:
    """2,567 M parameters in the UNet, 84 M in the VAE, 123 M and 695 M in the text encoders, 986 M in the scorer."""
    with torch.device(device):
        first = _tower(768, 12, 12, hidden_act="quick_gelu", vocab_size=49408)
        second = _tower(1280, 32, 20, vocab_size=49408)
        build.save_half(build.sdxl(UNET, VAE, first, second, gain=1), folder / "model")
        text, vision = _tower(1024, 24, 16, vocab_size=49408), _tower(1280, 32, 16, image_size=224, patch_size=14)
        build.save_clip(folder / "scorer", text, vision, projection=1024)


def _tower(width: int, layers: int, heads: int, **settings) -> dict:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return shape | {"num_attention_heads": heads, "hidden_act": "gelu"} | settings
