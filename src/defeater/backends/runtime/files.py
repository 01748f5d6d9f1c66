"""Which files of a Transformers repository are downloaded, hashed and loaded."""

from collections.abc import Sequence

from defeater.errors import InputError

_SETTINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def transformers_files(offered: Sequence[str]) -> list[str]:
    """The settings, the tokenizer and one copy of the weights. Never code."""
    top = [name for name in offered if "/" not in name]
    safe = [name for name in top if name.startswith("model") and name.endswith(".safetensors")]
    weights = safe or [name for name in top if name.startswith("pytorch_model") and name.endswith(".bin")]
    if "model_index.json" in top:
        raise InputError("this is a diffusers pipeline", 'Set kind = "diffusion" under [model].')
    if "config.json" not in top or not weights:
        raise InputError(
            "it holds no Transformers model: config.json or the weights are missing",
            "Name a hub model, or a folder written by `save_pretrained`.",
        )
    return sorted([name for name in top if name.endswith(_SETTINGS)] + weights)
