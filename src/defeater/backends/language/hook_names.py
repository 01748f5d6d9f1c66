"""Where TransformerLens's hooks lie within a block."""

import re

import torch
from torch import Tensor

HOOK_NAME = re.compile(r"blocks\.(\d+)\.((?:\w+\.)?hook_\w+)")
_ATTENTION = ("attn", "attention", "self_attn", "self_attention")
# Of each hook's places, the first that an architecture has is the one.
_HOOKS = {
    "hook_resid_pre": [":input"],
    "hook_resid_post": [""],
    "hook_resid_mid": [f".{name}:input" for name in ("ln_2", "post_attention_layernorm", "final_layer_norm")],
    "hook_attn_out": [f".{name}" for name in _ATTENTION],
    "hook_mlp_out": [".mlp", ".feed_forward", ".fc2"],
    "attn.hook_z": [f".{name}.{out}:input" for name in _ATTENTION for out in ("c_proj", "dense", "o_proj", "out_proj")],
    "mlp.hook_post": [f".mlp.{out}:input" for out in ("c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out")],
}
# In blocks that norm what each half adds, `post_attention_layernorm` means something else.
_NORMED_HOOKS = _HOOKS | {
    "hook_resid_mid": [".pre_feedforward_layernorm:input", ".mlp:input"],
    "hook_attn_out": [".post_attention_layernorm"],
    "hook_mlp_out": [".post_feedforward_layernorm"],
}


def block_hooks(block: str, seen: dict[str, Tensor]) -> dict[str, str]:
    """The hook names of one block. Those that write to the residual stream are kept only if their tensors add up."""
    table = _NORMED_HOOKS if f"{block}.post_feedforward_layernorm" in seen else _HOOKS
    hooks = {
        hook: found[0]
        for hook, tails in table.items()
        if (found := [block + one for one in tails if block + one in seen])
    }

    def adds_up(total: str, *parts: str) -> bool:
        if not hooks.keys() >= {total, *parts}:
            return False
        whole, *terms = (seen[hooks[hook]].flatten().float().cpu() for hook in (total, *parts))
        added = sum(terms[1:], torch.zeros_like(whole))
        rounding = 4 * torch.finfo(seen[hooks[total]].dtype).eps * whole.norm()
        return not (whole - terms[0] - added).norm() > 0.01 * added.norm() + rounding

    unproven = set()
    if not adds_up("hook_resid_post", "hook_resid_pre", "hook_attn_out", "hook_mlp_out"):
        unproven = {"hook_attn_out", "hook_mlp_out", "hook_resid_mid"}
    # Where attention and MLP run side by side, the MLP reads the block's input.
    elif not adds_up("hook_resid_mid", "hook_resid_pre", "hook_attn_out"):
        unproven = {"hook_resid_mid"}
    return {hook: site for hook, site in hooks.items() if hook not in unproven}
