"""SAELens, from version 1 on. It is also the format that defeater writes."""

import json
from typing import Any

from safetensors.torch import save

from defeater.sae.dictionary import Activation, Conventions, Dictionary, Normalization
from defeater.sae.formats.stored import Stored, not_built

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"

_ACTIVATIONS: dict[str, Activation] = {
    "standard": "relu",
    "gated": "gated",
    "topk": "topk",
    "jumprelu": "jumprelu",
    "batchtopk": "jumprelu",  # a training checkpoint, whose running threshold stands in for the batch
    "matryoshka_batchtopk": "jumprelu",
}
# SAELens keeps these settings in its own list of releases, and not in their files.
_CENTRED_RELEASES = (
    "GPT2-Small-SAEs-Reformatted",
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "gpt2-small-mlp-out-saes",
)
_RESCALED_RELEASE = "Mistral-7B-Residual-Stream-SAEs"
# Centring the writing weights moves only what is, or is written to, the residual stream.
_CENTRED_HOOKS = ("hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "hook_embed")


def read(stored: Stored) -> Dictionary:
    config = stored.config | (stored.config.get("metadata") or {})
    activation, k = _activation(config)
    encoder, directions = stored["W_enc"].T, stored["W_dec"]
    bias = stored["b_gate" if activation == "gated" else "b_enc"]
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = directions.norm(dim=1)
        encoder, bias, directions = encoder * lengths[:, None], bias * lengths, directions / lengths[:, None]
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in stored.state:
            directions = directions * stored[name][:, None]

    extras: dict[str, Any] = {}
    if activation == "gated":
        scale = stored["r_mag"].exp()
        extras = {"gate_scale": scale, "gate_shift": stored["b_mag"] - scale * bias}
    elif "log_threshold" in stored.state:
        extras = {"threshold": stored["log_threshold"].exp()}
    elif activation == "jumprelu":
        name = "topk_threshold" if "topk_threshold" in stored.state else "threshold"
        extras = {"threshold": stored[name].expand(len(bias))}

    site = config.get("hook_name") or config.get("hook_point")
    centres = (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    centres = centres or any(release in stored.path for release in _CENTRED_RELEASES)
    normalization, notes = _normalization(config, stored.path)
    conventions = Conventions(
        "saelens",
        activation,
        k,
        subtracts_bias=config.get("apply_b_dec_to_input", True),
        normalization=normalization,
        site=site,
        view=config.get("view"),
        centred=bool(centres) and (site is None or site.endswith(_CENTRED_HOOKS)),
        start_token=config.get("prepend_bos"),
        context=config.get("context_size"),
        model=config.get("model_name"),
        notes=notes,
    )
    return Dictionary(encoder, bias, directions, stored["b_dec"], conventions, **extras)


def _activation(config: dict[str, Any]) -> tuple[Activation, int | None]:
    architecture = config.get("architecture", "standard")
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if architecture not in _ACTIVATIONS:
        raise not_built(f"the SAELens architecture {architecture!r}")
    if function not in ("relu", "topk"):
        raise not_built(f"the activation function {function!r}")
    if config.get("hook_head_index", config.get("hook_point_head_index")) is not None:
        raise not_built("an SAE of a single attention head")
    if "topk" in (architecture, function):
        return "topk", config.get("k") or (config.get("activation_fn_kwargs") or {}).get("k")
    return _ACTIVATIONS[architecture], None


def _normalization(config: dict[str, Any], path: str) -> tuple[Normalization, tuple[str, ...]]:
    name = "constant_norm_rescale" if _RESCALED_RELEASE in path else config.get("normalize_activations") or "none"
    if name in ("none", "layer_norm", "constant_norm_rescale"):
        return name, ()  # type: ignore[return-value]
    if name in (True, "expected_average_only_in", "covariance_whitening"):
        return "none", ("the input scaling used in training is not stored, and is taken to be folded into the weights",)
    raise not_built(f"the normalisation {name!r}")


def write(sae: Dictionary) -> dict[str, bytes]:
    """The files, by name, of a TopK or JumpReLU dictionary."""
    conventions = sae.conventions
    tensors = {"W_enc": sae.encoder.T, "b_enc": sae.encoder_bias, "W_dec": sae.directions, "b_dec": sae.decoder_bias}
    if sae.threshold is not None:
        tensors["threshold"] = sae.threshold
    config = {
        "architecture": conventions.activation,
        "d_in": sae.d_in,
        "d_sae": sae.width,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": conventions.subtracts_bias,
        "normalize_activations": conventions.normalization,
        **({"k": conventions.k, "rescale_acts_by_decoder_norm": False} if conventions.activation == "topk" else {}),
        "metadata": {
            "sae_lens_version": "6.0.0",  # the layout's version: with none, SAELens reads the file as an older one
            "model_name": conventions.model,
            "model_class_name": "AutoModelForCausalLM",
            "hook_name": conventions.site,
            "view": conventions.view,
            "prepend_bos": conventions.start_token,
            "context_size": conventions.context,
        },
    }
    weights = save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
    return {CONFIG: json.dumps(config, indent=2).encode(), WEIGHTS: weights}
