"""OpenAI's sparse_autoencoder, and sdxl-unbox, which keeps its tensor names."""

import re

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored, not_built

_HOOKS = {
    "resid_post_mlp": "hook_resid_post",
    "resid_post_attn": "hook_resid_mid",
    "resid_delta_attn": "hook_attn_out",
    "resid_delta_mlp": "hook_mlp_out",
    "mlp_post_act": "mlp.hook_post",
}
_PLACE = re.compile(rf"({'|'.join(_HOOKS)})\w*/autoencoders/(\d+)\.pt$")


def read(stored: Stored) -> Dictionary:
    place = _PLACE.search(stored.path)
    site = place and f"blocks.{place[2]}.{_HOOKS[place[1]]}"
    activation, settings = stored.state.get("activation", "ReLU"), stored.state.get("activation_state_dict", {})
    if activation == "ReLU":
        return _dictionary(stored, Conventions("openai", "relu", site=site))
    if activation != "TopK":
        raise not_built(f"the activation {activation!r}")
    if (after := settings.get("postact_fn", "ReLU")) != "ReLU":
        raise not_built(f"a TopK followed by {after!r}")
    return _dictionary(stored, Conventions("openai", "topk", settings["k"], normalization="layer_norm", site=site))


def read_sdxl_unbox(stored: Stored) -> Dictionary:
    block = re.search(r"unet\.((?:\w+\.)+?attentions\.\d+)_k\d", stored.path)
    site = block and f"unet.{block[1]}"
    return _dictionary(stored, Conventions("sdxl-unbox", "topk", stored.config["k"], site=site, view="update"))


def _dictionary(stored: Stored, conventions: Conventions) -> Dictionary:
    encoder, directions = stored["encoder.weight"], stored["decoder.weight"].T
    return Dictionary(encoder, stored["latent_bias"], directions, stored["pre_bias"], conventions)
