"""Gemma Scope and Gemma Scope 2."""

import re

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored, not_built

# The first release names the hook in the repository's name, and the second in a folder's.
_HOOKS = {
    "-res": "hook_resid_post",
    "resid_post": "hook_resid_post",
    "-mlp": "hook_mlp_out",
    "mlp_out": "hook_mlp_out",
    "-att": "attn.hook_z",
    "attn_out": "attn.hook_z",
}
_PLACE = re.compile(rf"({'|'.join(_HOOKS)})(?:_all)?/(?:snapshots/\w+/)?layer_(\d+)")


def read(stored: Stored) -> Dictionary:
    config = stored.config
    if re.search(r"[-/](transcoders?|clt|crosscoder)(_all)?/", stored.path) or config.get("type", "sae") != "sae":
        raise not_built("a transcoder or crosscoder")
    if config.get("affine_connection") or "affine_skip_connection" in stored.state:
        raise not_built("an SAE with a skip connection")
    if config.get("architecture", "jump_relu") != "jump_relu":
        raise not_built(f"the Gemma Scope architecture {config['architecture']!r}")
    if re.search(r"/embedding/width_", stored.path):
        raise not_built("an SAE of Gemma's embedding before it is scaled, a tensor that no module puts out")
    letter = "w" if "w_enc" in stored.state else "W"
    conventions = Conventions(
        "gemma-scope-2" if stored.path.endswith(".safetensors") else "gemma-scope",
        "jumprelu",
        subtracts_bias=False,
        site=_site(stored),
        start_token=True,
        model=config.get("model_name"),
    )
    encoder, directions = stored[f"{letter}_enc"].T, stored[f"{letter}_dec"]
    return Dictionary(encoder, stored["b_enc"], directions, stored["b_dec"], conventions, stored["threshold"])


def _site(stored: Stored) -> str | None:
    # A hook name comes first, because a module's path differs between the text and the multimodal model.
    if place := _PLACE.search(stored.path):
        return f"blocks.{place[2]}.{_HOOKS[place[1]]}"
    if module := stored.config.get("hf_hook_point_in"):
        return re.sub(r"\.input$", ":input", module.removesuffix(".output"))
    return None
