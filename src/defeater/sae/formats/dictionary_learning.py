"""dictionary_learning, in whose layout SAEBench publishes too."""

from dataclasses import replace

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored, not_built


def read(stored: Stored) -> Dictionary:
    trainer = stored.config["trainer"]
    kind, layer = trainer["dict_class"], trainer.get("layer")
    plain = Conventions(
        "dictionary_learning",
        "relu",
        site=None if layer is None else f"blocks.{layer}.hook_resid_post",
        context=(stored.config.get("buffer") or {}).get("ctx_len"),
        model=trainer.get("lm_name"),
    )
    match kind:
        case "AutoEncoder":
            # The library rescales to unit decoder rows as it loads, and published dashboards show those latents.
            encoder, directions = stored["encoder.weight"], stored["decoder.weight"].T
            lengths = directions.norm(dim=1, keepdim=True)
            bias = stored["encoder.bias"] * lengths[:, 0]
            return Dictionary(encoder * lengths, bias, directions / lengths, stored["bias"], plain)
        case "GatedAutoEncoder":
            scale, bias = stored["r_mag"].exp(), stored["gate_bias"]
            return Dictionary(
                stored["encoder.weight"],
                bias,
                stored["decoder.weight"].T,
                stored["decoder_bias"],
                replace(plain, activation="gated"),
                gate_scale=scale,
                gate_shift=stored["mag_bias"] - scale * bias,
            )
        case "AutoEncoderTopK" | "BatchTopKSAE":
            tensors = stored["encoder.weight"], stored["encoder.bias"], stored["decoder.weight"].T, stored["b_dec"]
        case "MatryoshkaBatchTopKSAE" | "JumpReluAutoEncoder":
            tensors = stored["W_enc"].T, stored["b_enc"], stored["W_dec"], stored["b_dec"]
        case _:
            raise not_built(f"the dictionary_learning class {kind!r}")

    if kind == "AutoEncoderTopK":
        return Dictionary(*tensors, replace(plain, activation="topk", k=trainer.get("k")))
    if kind != "JumpReluAutoEncoder" and stored["threshold"] < 0:
        notes = ("its threshold was never estimated, so latents are selected within each item",)
        return Dictionary(*tensors, replace(plain, activation="batchtopk", k=trainer.get("k"), notes=notes))
    conventions = replace(plain, activation="jumprelu", subtracts_bias=kind != "JumpReluAutoEncoder")
    return Dictionary(*tensors, conventions, threshold=stored["threshold"].expand(len(tensors[1])))
