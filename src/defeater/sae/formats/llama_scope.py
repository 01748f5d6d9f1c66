"""Llama Scope."""

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored, not_built

_PUBLISHED = {
    "norm_activation": "dataset-wise",
    "sparsity_include_decoder_norm": True,
    "apply_decoder_bias_to_pre_encoder": False,
}


def read(stored: Stored) -> Dictionary:
    config = stored.config
    site, threshold = config["hook_point_in"], config["jump_relu_threshold"]
    if (config.get("hook_point_out") or site) != site:
        raise not_built("a transcoder")
    if config.get("use_glu_encoder"):
        raise not_built("a Llama Scope SAE with a GLU encoder")
    if config.get("act_fn") != "jumprelu" and not (config.get("act_fn") == "topk" and threshold > 0):
        raise not_built(f"the Llama Scope activation {config.get('act_fn')!r}")
    for setting, published in _PUBLISHED.items():
        if config.get(setting) != published:
            raise not_built(f"a Llama Scope SAE whose {setting} is {config.get(setting)!r}")

    # The tensors are in units where the data's mean norm is the root of its width.
    scale = config["d_model"] ** 0.5 / config["dataset_average_activation_norm"]["in"]
    directions = stored["decoder.weight"].T
    lengths = directions.norm(dim=1)
    return Dictionary(
        stored["encoder.weight"] * lengths[:, None],
        stored["encoder.bias"] * lengths / scale,
        directions / lengths[:, None],
        stored["decoder.bias"] / scale,
        Conventions("llama-scope", "jumprelu", subtracts_bias=False, site=site, start_token=True),
        threshold=lengths.new_full(lengths.shape, threshold),
    )
