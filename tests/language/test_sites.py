"""Each name reaches its own tensor, and no neighbour of the same shape."""

import by_hand
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose

from defeater import LanguageModel
from defeater.errors import InputError

NAMES = ["hook_resid_mid", "attn.hook_z", "hook_attn_out", "mlp.hook_post", "hook_mlp_out"]
MODULES = {
    "gpt2": ["ln_2:input", "attn.c_proj:input", "attn", "mlp.c_proj:input", "mlp"],
    "gpt_neox": [None, "attention.dense:input", "attention", "mlp.dense_4h_to_h:input", "mlp"],
    "llama": ["post_attention_layernorm:input", "self_attn.o_proj:input", "self_attn", "mlp.down_proj:input", "mlp"],
    "gemma2": [
        "pre_feedforward_layernorm:input",
        "self_attn.o_proj:input",
        "post_attention_layernorm",
        "mlp.down_proj:input",
        "post_feedforward_layernorm",
    ],
    # Its attention and MLP return the residual stream, not what they add to it.
    "bloom": [None, "self_attention.dense:input", None, "mlp.dense_4h_to_h:input", None],
}
PROMPTS, VECTORS = ["The dog saw a cat", "My cat is"], np.random.default_rng(0).normal(size=(2, 32))


@pytest.mark.parametrize("architecture", MODULES)
def test_hook_names(build, architecture):
    lm = build(architecture)
    block = by_hand.blocks(lm.model)[2]

    assert lm.resolve("blocks.2.hook_resid_pre") == f"{block}:input"
    assert lm.resolve("blocks.2.hook_resid_post") == block
    assert lm.model.get_submodule(lm.resolve("hook_embed")) is lm.model.get_input_embeddings()
    for name, module in zip(NAMES, MODULES[architecture], strict=True):
        if module:
            assert lm.resolve(f"blocks.2.{name}") == f"{block}.{module}"
        else:
            with pytest.raises(InputError, match=f"no {name}"):
                lm.resolve(f"blocks.2.{name}")


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("layers.2", "model.layers.2"),
        ("layers.2.mlp", "model.layers.2.mlp"),
        ("embed_tokens", "model.embed_tokens"),
        ("model.layers[2].output", "model.layers.2"),
        ("model.layers.2.self_attn.o_proj.input", "model.layers.2.self_attn.o_proj:input"),
        ("blocks.2.hook_resid_post:update", "model.layers.2:update"),
    ],
)
def test_other_libraries_names(build, name, site):
    assert build("gemma2").resolve(name) == site


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("transformer.h.4", "transformer.h.0 to transformer.h.3"),
        ("blocks.4.hook_resid_post", "no site"),
        ("transformr.h.1", "Did you mean 'transformer.h.1'"),
        ("transformer.h.1:sideways", "no site"),
        ("blocks.1.attn.hook_pattern", "hook_resid_pre"),
        *((site, "one vector for each token") for site in ("transformer.h", "wpe", "lm_head", "h.1.mlp.c_fc:update")),
    ],
)
def test_a_name_that_is_no_site_is_refused(lm, site, message):
    with pytest.raises(InputError, match=message):
        lm.width(site)


@pytest.mark.usefixtures("on_path")
@pytest.mark.parametrize(
    ("architecture", "name", "module"),
    [
        ("gpt2", "blocks.2.hook_resid_pre", "transformer.h.1"),
        # The middle of the stream feeds both the MLP and the block's output, as what attention adds does.
        ("gpt2", "blocks.2.hook_resid_mid", "transformer.h.2.attn"),
        ("llama", "blocks.3.hook_resid_mid", "model.layers.3.self_attn"),
        ("gemma2", "blocks.2.hook_resid_mid", "model.layers.2.post_attention_layernorm"),
    ],
)
def test_an_edit_in_the_stream_equals_one_at_what_feeds_it(build, architecture, name, module):
    lm = build(architecture)

    found = lm.sweep(PROMPTS, name, VECTORS, "all", answers=[" hippo"])

    assert_allclose(
        found, by_hand.sweep(lm.model, lm.tokenizer, PROMPTS, module, VECTORS, "all", [" hippo"]), atol=1e-4
    )


def test_a_model_that_reads_ahead_is_refused():
    with pytest.raises(InputError, match="not causal"):
        LanguageModel(tiny.model("bert", intermediate_size=48, pad_token_id=1), tiny.tokenizer())
