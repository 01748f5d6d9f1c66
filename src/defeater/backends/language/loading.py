"""Loading a model with every choice that could move a number made explicitly."""

from pathlib import Path
from typing import Any

import torch
import transformers

from defeater.backends.interface import Resources
from defeater.backends.runtime.devices import choose_device
from defeater.backends.runtime.weights import load_network, load_tokenizer, loading
from defeater.errors import InputError
from defeater.study.language import LanguageSpec


def open_model(spec: LanguageSpec, resources: Resources) -> tuple[Any, Any]:
    """The model and its tokenizer. The caller may hand over a `LanguageModel`, a bare model, or the pair."""
    given = resources.model
    with loading(spec.source):
        if given is None:
            given = _load_causal(resources.folders[spec.source], spec, resources.device)
        if isinstance(given, torch.nn.Module):
            given = given, load_tokenizer(resources.folders[spec.source])
    model, tokenizer = given if isinstance(given, tuple) else (given.model, given.tokenizer)
    if dtype_name(model) != spec.dtype:
        raise InputError(
            f"the study declares {spec.dtype}, but the model that was handed over is in {dtype_name(model)}",
            f"Load it with dtype=torch.{spec.dtype}, or declare the other dtype and freeze again.",
            field="model.dtype",
        )
    return model, tokenizer


def dtype_name(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def _load_causal(folder: Path, spec: LanguageSpec, device: str | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"a {config.model_type!r} model is not a causal language model", "Name one that is.")
    # The fused kernel cannot cap attention logits, and some architectures have no other than their own.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    fused = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa and not capped
    return load_network(
        transformers.AutoModelForCausalLM,
        folder,
        spec.dtype,
        "auto" if device == "auto" else choose_device(device),
        attn_implementation=spec.attention if fused else "eager",
        trust_remote_code=False,
    )
