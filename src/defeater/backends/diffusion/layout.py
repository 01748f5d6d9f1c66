"""Which files of a diffusers repository are downloaded, hashed and loaded."""

import re
from collections.abc import Sequence

from defeater.errors import InputError

NETWORKS = ("unet", "vae", "text_encoder", "text_encoder_2")
PARTS = (*NETWORKS, "scheduler", "tokenizer", "tokenizer_2")

_WEIGHTS = r"(diffusion_pytorch_model|model|pytorch_model)"
_SHARD = r"(-\d+-of-\d+)?"


def pipeline_files(offered: Sequence[str], variant: str | None) -> list[str]:
    """Settings, tokenizers and one copy of each network. Never code, ONNX copies or a safety checker."""
    if "model_index.json" not in offered:
        raise InputError(
            "it holds no diffusers pipeline: model_index.json is missing",
            "Name a hub pipeline, or a folder written by the pipeline's `save_pretrained`.",
        )
    # The earliest pipelines keep their UNet and scheduler at the top.
    folders = {"unet": "", "scheduler": ""} if is_flat(offered) else {part: f"{part}/" for part in PARTS}
    chosen = {"model_index.json"}
    for part, folder in folders.items():
        names = [name.removeprefix(folder) for name in offered if name.startswith(folder)]
        wanted = [name for name in names if re.fullmatch(r"[^/.]+\.(json|txt)", name)]
        if part in NETWORKS and names:
            # As in diffusers, a part that lacks the variant falls back on its plain weights. The UNet never does.
            found = weights(names, variant) or (part != "unet" and weights(names, None))
            if not found:
                raise InputError(
                    f"its {part} has no weights" + (f" of the variant {variant!r}" if variant else ""),
                    'Set model.variant to match the files: "fp16" for *.fp16.safetensors, none for *.safetensors.',
                )
            wanted += found
        chosen |= {folder + name for name in wanted}
    return sorted(chosen)


def is_flat(offered: Sequence[str]) -> bool:
    return "unet/config.json" not in offered


def weights(names: Sequence[str], variant: str | None) -> list[str]:
    """One network's weight files of this variant, with their index if they are sharded. Safetensors come first."""
    tag = re.escape(f".{variant}") if variant else ""
    for suffix in ("safetensors", "bin"):
        pattern = rf"{_WEIGHTS}({tag}{_SHARD}\.{suffix}|\.{suffix}\.index{tag}\.json)"
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            return found
    return []
