"""Goodfire's SAEs for Llama and for SDXL-Turbo: bare state dicts, whose settings are only in the publisher's code."""

import re

from defeater.sae.dictionary import Conventions, Dictionary
from defeater.sae.formats.stored import Stored

SDXL_K = 10


def read_llama(stored: Stored) -> Dictionary:
    layer = re.search(r"-SAE-l(\d+)\.pth?$", stored.path)
    site = layer and f"blocks.{layer[1]}.hook_resid_post"
    return _dictionary(stored, "_linear", Conventions("goodfire-llama", "relu", subtracts_bias=False, site=site))


def read_sdxl(stored: Stored) -> Dictionary:
    block = re.search(r"-SAE-l(down|up)\.attns\.(\d+)\.(\d+)", stored.path)
    notes = ["it stores no threshold, so latents are selected within each item"]
    if stored.k is None:
        notes.append(f"it stores no k, so the published {SDXL_K} is used")
    conventions = Conventions(
        "goodfire-sdxl",
        "batchtopk",
        stored.k or SDXL_K,
        subtracts_bias=False,
        site=block and f"unet.{block[1]}_blocks.{block[2]}.attentions.{block[3]}",
        notes=tuple(notes),
    )
    return _dictionary(stored, "", conventions)


def _dictionary(stored: Stored, suffix: str, conventions: Conventions) -> Dictionary:
    encoder, decoder = f"encoder{suffix}", f"decoder{suffix}"
    directions, bias = stored[f"{decoder}.weight"].T, stored[f"{decoder}.bias"]
    return Dictionary(stored[f"{encoder}.weight"], stored[f"{encoder}.bias"], directions, bias, conventions)
