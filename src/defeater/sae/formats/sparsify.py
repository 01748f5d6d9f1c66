"""EleutherAI's sparsify."""

import re

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored, not_built

# The folder is named for a module under the model's base, with a suffix if several seeds were trained.
_MODULE = re.compile(r"(?:\w+\.)*\w+\.\d+(?:\.\w+)*|embed_tokens|embed_in|wte")


def read(stored: Stored) -> Dictionary:
    config = stored.config
    activation = config.get("activation", "topk")
    if config.get("transcode"):
        raise not_built("a transcoder")
    if config.get("skip_connection") or "W_skip" in stored.state:
        raise not_built("an SAE with a skip connection")
    if config.get("signed"):
        raise not_built("an SAE with signed latents")
    if activation not in ("topk", "groupmax"):
        raise not_built(f"the sparsify activation {activation!r}")
    conventions = Conventions(
        "sparsify",
        activation,
        config.get("k"),
        site=stored.folder if _MODULE.fullmatch(stored.folder) else None,
        view="output",
        context=stored.outer_config.get("ctx_len"),
        model=stored.outer_config.get("model"),
    )
    return Dictionary(stored["encoder.weight"], stored["encoder.bias"], stored["W_dec"], stored["b_dec"], conventions)
