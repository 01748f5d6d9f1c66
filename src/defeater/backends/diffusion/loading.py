"""Building a stock pipeline from verified files, with no code of the repository's and nothing that alters pictures."""

import copy
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from defeater.backends.diffusion.layout import NETWORKS, PARTS, is_flat, weights
from defeater.backends.runtime.hooks import twin
from defeater.backends.runtime.weights import load_network, load_tokenizer, loading
from defeater.errors import InputError, nearest
from defeater.record.hub import listing
from defeater.study.diffusion import DiffusionSpec

# The safety checker blanks pictures and the watermark marks them, so neither is ever built.
_PIPELINES: dict[str, dict[str, Any]] = {
    "StableDiffusionXLPipeline": {"add_watermarker": False},
    "StableDiffusionPipeline": {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
    "DDPMPipeline": {},
    "DDIMPipeline": {},
    "PNDMPipeline": {},
}
_CLASSES = {
    "unet": ("UNet2DConditionModel", "UNet2DModel"),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel",),
    "text_encoder_2": ("CLIPTextModelWithProjection",),
    "tokenizer": ("CLIPTokenizer", "CLIPTokenizerFast"),
    "tokenizer_2": ("CLIPTokenizer", "CLIPTokenizerFast"),
    # These draw noise only from the generators that they are given, which pairing depends on.
    "scheduler": (
        "DDIMScheduler",
        "DDPMScheduler",
        "DEISMultistepScheduler",
        "DPMSolverMultistepScheduler",
        "DPMSolverSinglestepScheduler",
        "EulerAncestralDiscreteScheduler",
        "EulerDiscreteScheduler",
        "HeunDiscreteScheduler",
        "KDPM2AncestralDiscreteScheduler",
        "KDPM2DiscreteScheduler",
        "LCMScheduler",
        "LMSDiscreteScheduler",
        "PNDMScheduler",
        "UniPCMultistepScheduler",
    ),
}


def load_pipeline(spec: DiffusionSpec, folder: Path, device: torch.device) -> Any:
    with loading(spec.source):
        index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
        kind = _supported(index["_class_name"], tuple(_PIPELINES), "pipeline")
        flat, parts = is_flat(listing(folder)), {}
        for part in PARTS:
            if (name := index.get(part, (None, None))[1]) is not None:
                parts[part] = _load_part(spec, part, name, folder if flat else folder / part, device)
        return _assemble(spec, kind, parts, index)


def adopt_pipeline(spec: DiffusionSpec, given: Any) -> Any:
    """A pipeline of our own around the caller's weights, so that theirs keeps its hooks, mode and precision."""
    kind = _supported(type(given).__name__, tuple(_PIPELINES), "pipeline")
    if given.unet.dtype != getattr(torch, spec.dtype):
        raise InputError(
            f"the pipeline that was handed over is in {given.unet.dtype}, but the study declares {spec.dtype}",
            "Load it in the declared dtype.",
        )
    parts = {part: found for part in PARTS if (found := getattr(given, part, None)) is not None}
    parts |= {part: twin(parts[part]) for part in NETWORKS if part in parts}
    if "vae" in parts:
        parts["vae"] = copy.deepcopy(parts["vae"])  # its dtype may change
    return _assemble(spec, kind, parts, given.config)


def _load_part(spec: DiffusionSpec, part: str, name: str, folder: Path, device: torch.device) -> Any:
    library = diffusers if part in ("unet", "vae", "scheduler") else transformers
    # Only its settings are kept when the study names another scheduler.
    name = spec.scheduler or name if part == "scheduler" else name
    loader = getattr(library, _supported(name, _CLASSES[part], part))
    if part == "scheduler":
        return loader.from_pretrained(folder, local_files_only=True)
    if part not in NETWORKS:
        return load_tokenizer(folder, transformers.CLIPTokenizer)
    names = listing(folder)
    variant = spec.variant if weights(names, spec.variant) else None
    safe = any("safetensors" in name for name in weights(names, variant))
    # Weights stored in float32 are rounded to the study's dtype first, unless the decoder's own is declared.
    dtype = spec.decoder_dtype or spec.dtype if part == "vae" else spec.dtype
    return load_network(loader, folder, dtype, device, variant=variant, use_safetensors=safe)


def _assemble(spec: DiffusionSpec, kind: str, parts: dict[str, Any], index: Any) -> Any:
    name = _supported(spec.scheduler or type(parts["scheduler"]).__name__, _CLASSES["scheduler"], "scheduler")
    settings = {"timestep_spacing": spec.timestep_spacing} if spec.timestep_spacing else {}
    parts["scheduler"] = getattr(diffusers, name).from_config(parts["scheduler"].config, **settings)
    options = dict(_PIPELINES[kind])
    if kind == "StableDiffusionXLPipeline":
        options["force_zeros_for_empty_prompt"] = index.get("force_zeros_for_empty_prompt", True)
    # The DDIM and PNDM pipelines would replace a declared scheduler with their own.
    unconditional = "vae" not in parts and spec.scheduler
    return getattr(diffusers, "DDPMPipeline" if unconditional else kind)(**parts, **options)


def _supported(name: str, known: tuple[str, ...], what: str) -> str:
    if name not in known:
        raise InputError(
            f"the {what} {name!r} is not supported", f"{nearest(str(name), known)}These are: {', '.join(known)}."
        )
    return name
