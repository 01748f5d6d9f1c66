import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from defeater import load_sae
from defeater.errors import InputError
from defeater.sae.files import sae_files
from defeater.sae.loading import read_sae

SITES = {
    **dict.fromkeys(
        [f"dictionary-learning-{kind}" for kind in ("batchtopk", "gated", "jumprelu", "standard", "topk")]
        + [f"saelens-{kind}" for kind in ("batchtopk-checkpoint", "batchtopk-exported", "gated", "jumprelu", "topk")]
        + ["dictionary-learning-matryoshka-batchtopk", "saelens-v5-topk-layer-norm", "llama-scope"],
        "blocks.1.hook_resid_post",
    ),
    **dict.fromkeys(["gemma-scope", "goodfire-llama", "goodfire-sdxl", "openai-relu", "openai-topk", "sdxl-unbox"]),
    "saelens-standard": "blocks.1.hook_resid_pre",
    "saelens-v5-standard": "blocks.1.hook_resid_pre",
    "saelens-standard-norm-rescale": "blocks.0.hook_mlp_out",
    "sparsify-topk": "layers.1",
    "sparsify-groupmax": "layers.0.mlp",
    "gemma-scope-2": "model.layers.1",
}


@pytest.mark.parametrize("case", sorted(SITES))
def test_each_library_s_own_outputs_are_reproduced(outside_data, case):
    folder = outside_data / "sae" / case
    expected, sae = load_file(folder / "expected.safetensors"), load_sae(folder)

    latents = sae.encode(expected["x"])

    torch.testing.assert_close(latents, expected["latents"], atol=1e-5, rtol=0)
    torch.testing.assert_close(sae.decode(latents, like=expected["x"]), expected["reconstruction"], atol=1e-5, rtol=0)
    assert (sae.conventions.site, sae.conventions.centred) == (SITES[case], case == "saelens-v5-standard")


def test_two_pictures_in_one_call_are_each_encoded_alone(outside_data):
    expected = load_file(outside_data / "sae/goodfire-sdxl/expected.safetensors")

    both = load_sae(outside_data / "sae/goodfire-sdxl/sae.pt").encode(
        torch.stack([expected["x"], expected["x_second"]])
    )

    torch.testing.assert_close(both, torch.stack([expected["latents"], expected["latents_second"]]), atol=1e-5, rtol=0)


# Square, so that no reader could take the orientation from the shapes.
X, E, D = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(0))
B, C = E[0] / 3, D[0] / 3
LENS = {"W_enc": E, "b_enc": B, "W_dec": D, "b_dec": C}
LINEAR = {"encoder.weight": E.T, "encoder.bias": B, "decoder.weight": D.T, "decoder.bias": C}
SPARSIFY = {"encoder.weight": E.T, "encoder.bias": B, "W_dec": D, "b_dec": C}
OPENAI = {"encoder.weight": E.T, "latent_bias": B, "decoder.weight": D.T, "pre_bias": C}
LLAMA_SCOPE = {
    "hook_point_in": "blocks.4.hook_mlp_out",
    "act_fn": "jumprelu",
    "jump_relu_threshold": 1.0,
    "d_model": 12,
    "dataset_average_activation_norm": {"in": 12**0.5},
    "norm_activation": "dataset-wise",
    "sparsity_include_decoder_norm": True,
    "apply_decoder_bias_to_pre_encoder": False,
}
LESS_BIAS, AS_GIVEN = (X - C) @ E + B, X @ E + B


def top(pre, k):
    return pre.relu() * (pre >= pre.sort(descending=True).values[..., k - 1 : k])


def lens(config=None, **tensors):
    return {"cfg.json": config or {}, "sae_weights.safetensors": LENS | tensors}


def learnt(kind, **tensors):
    state = {name: LINEAR[name] for name in ("encoder.weight", "encoder.bias", "decoder.weight")} | {"b_dec": C}
    return {"config.json": {"trainer": {"dict_class": kind, "k": 2, "layer": 3}}, "ae.pt": state | tensors}


def written(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".safetensors":
            save_file({key: tensor.contiguous().clone() for key, tensor in content.items()}, path)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            torch.save(content, path)
    return folder


@pytest.mark.parametrize(
    ("files", "latents", "site"),
    [
        (lens({"hook_point": "blocks.2.hook_resid_pre"}), LESS_BIAS.relu(), "blocks.2.hook_resid_pre"),
        (lens({"activation_fn": "topk", "activation_fn_kwargs": {"k": 2}}), top(LESS_BIAS, 2), None),
        (
            lens({"architecture": "jumprelu", "apply_b_dec_to_input": False}, log_threshold=torch.zeros(12)),
            AS_GIVEN * (AS_GIVEN > 1),
            None,
        ),
        ({"h.6/seed1/cfg.json": {"k": 3}, "h.6/seed1/sae.safetensors": SPARSIFY}, top(LESS_BIAS, 3), "h.6"),
        (learnt("AutoEncoderTopK", threshold=torch.tensor(9.0)), top(LESS_BIAS, 2), "blocks.3.hook_resid_post"),
        (
            learnt("BatchTopKSAE", threshold=torch.tensor(-1.0)),
            top(LESS_BIAS.flatten(), 24).view(12, 12),
            "blocks.3.hook_resid_post",
        ),
        (
            {"gemma-scope-2b-pt-att/layer_7/width_16k/average_l0_9/params.npz": LENS | {"threshold": torch.ones(12)}},
            AS_GIVEN * (AS_GIVEN > 1),
            "blocks.7.attn.hook_z",
        ),
        ({"resid_delta_mlp/autoencoders/5.pt": OPENAI}, LESS_BIAS.relu(), "blocks.5.hook_mlp_out"),
        (
            {
                "unet.up_blocks.0.attentions.1_k10_hidden5120/final/config.json": {"k": 4},
                "unet.up_blocks.0.attentions.1_k10_hidden5120/final/state_dict.pth": {"state_dict": OPENAI},
                "unet.up_blocks.0.attentions.1_k10_hidden5120/final/mean.pt": B,
            },
            top(LESS_BIAS, 4),
            "unet.up_blocks.0.attentions.1",
        ),
        (
            {"Llama-3.1-8B-Instruct-SAE-l19.pth": {name.replace(".", "_linear."): LINEAR[name] for name in LINEAR}},
            AS_GIVEN.relu(),
            "blocks.19.hook_resid_post",
        ),
        (
            {"SDXL-Turbo-SAE-ldown.attns.2.1/weights.pt": LINEAR},
            top(AS_GIVEN.flatten(), 120).view(12, 12),
            "unet.down_blocks.2.attentions.1",
        ),
    ],
)
def test_files_follow_their_format_s_formula_and_name_their_site(tmp_path, files, latents, site):
    sae = load_sae(written(tmp_path, files))

    torch.testing.assert_close(sae.encode(X), latents)
    torch.testing.assert_close(sae.decode(latents), latents @ D + C)
    assert sae.conventions.site == site


def test_llama_scope_folds_in_the_decoder_lengths(tmp_path):
    sae = load_sae(written(tmp_path, {"hyperparams.json": LLAMA_SCOPE, "checkpoints/final.safetensors": LINEAR}))
    kept = AS_GIVEN * (AS_GIVEN * D.norm(dim=1) > 1)

    torch.testing.assert_close(sae.encode(X), kept * D.norm(dim=1))
    torch.testing.assert_close(sae.reconstruct(X), kept @ D + C)


def test_scaling_factors_multiply_the_latents_before_decoding(tmp_path):
    sae = load_sae(written(tmp_path, lens(scaling_factor=torch.arange(12.0))))

    torch.testing.assert_close(sae.reconstruct(X), (LESS_BIAS.relu() * torch.arange(12)) @ D + C)


def test_k_is_assumed_aloud_can_be_given_and_never_overrides_a_file(tmp_path):
    path = written(tmp_path, {"a/sae.pt": LINEAR, **lens({"architecture": "topk", "k": 3})}) / "a/sae.pt"

    assert load_sae(path).conventions.k == 10 and "published 10" in str(load_sae(path).conventions.notes)
    assert load_sae(path, k=2).encode(X).count_nonzero() == 24
    with pytest.raises(InputError, match="k = 2 cannot apply"):
        load_sae(tmp_path, k=2)


@pytest.mark.parametrize(
    ("source", "hook", "centre", "centred"),
    [
        ("mine", "blocks.1.hook_resid_pre", True, True),
        ("mine", "blocks.1.hook_resid_pre", False, False),
        ("mine", "blocks.1.attn.hook_z", True, False),
        ("jbloom/GPT2-Small-SAEs-Reformatted", "blocks.1.hook_resid_pre", None, True),
    ],
)
def test_a_study_s_sae_centres_the_model_s_activations_if_it_was_trained_so(tmp_path, source, hook, centre, centred):
    files = lens({"hook_name": hook, "model_from_pretrained_kwargs": {"center_writing_weights": centre}})

    sae = read_sae(written(tmp_path, files), list(files), source=source)

    torch.testing.assert_close(sae.encode(X), ((X - centred * X.mean(1, keepdim=True) - C) @ E + B).relu())


def test_a_weight_file_named_alone_brings_its_settings(tmp_path):
    written(tmp_path, lens({"architecture": "topk", "k": 3}))

    assert load_sae(tmp_path / "sae_weights.safetensors").conventions.k == 3


def test_a_module_s_folder_names_the_site_from_inside_it_too(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "layers.2.mlp", {"cfg.json": {"k": 3}, "sae.safetensors": SPARSIFY}))

    assert load_sae(".").conventions.site == "layers.2.mlp"


def test_only_one_sae_s_files_are_chosen_from_a_repository():
    offered = ["config.json", *(f"layers.{n}/{name}" for n in (1, 10) for name in ("cfg.json", "sae.safetensors"))]

    assert sae_files(offered, "layers.1/") == ["layers.1/sae.safetensors", "layers.1/cfg.json", "config.json"]
    with pytest.raises(InputError, match=r"2 SAEs.*\n.*'layers\.10'"):
        sae_files(offered)
    with pytest.raises(InputError, match=r"Did you mean 'layers\.10'"):
        sae_files(offered, "layer.10")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lens({"architecture": "skip_transcoder"}), "skip_transcoder"),
        (lens({"architecture": "matching_pursuit"}), "matching_pursuit"),
        (lens({"activation_fn_str": "tanh-relu"}), "tanh-relu"),
        (lens({"normalize_activations": "unheard_of"}), "unheard_of"),
        (lens({"hook_head_index": 0}), "single attention head"),
        (lens({"architecture": "topk"}), "k is None"),
        (lens({"architecture": "topk", "k": 13}), "k is 13"),
        (lens({"architecture": "topk", "k": "many"}), "do not fit"),
        (lens({"architecture": "gated"}), "no tensor 'b_gate'"),
        (lens({"metadata": 3}), "do not fit"),
        (lens(b_enc=B[:5]), "encoder_bias has shape"),
        (lens(W_dec=D / 0), "not finite"),
        (lens() | {"cfg.json": b"{"}, "cannot be read as JSON"),
        (lens() | {"sae_weights.safetensors": b"version https://git-lfs"}, "cannot be read"),
        ({"sae_weights.safetensors": LENS}, "without cfg.json"),
        ({"cfg.json": {"k": 2, "transcode": True}, "sae.safetensors": SPARSIFY}, "transcoder"),
        ({"cfg.json": {"k": 2, "signed": True}, "sae.safetensors": SPARSIFY}, "signed"),
        ({"cfg.json": {"k": 2}, "sae.safetensors": SPARSIFY | {"W_skip": E}}, "skip connection"),
        ({"cfg.json": {"k": 5, "activation": "groupmax"}, "sae.safetensors": SPARSIFY}, "equal groups"),
        (learnt("AutoEncoderNew"), "AutoEncoderNew"),
        ({"transcoder/layer_1/params.safetensors": LENS}, "transcoder"),
        (
            {"hyperparams.json": LLAMA_SCOPE | {"hook_point_out": "x"}, "checkpoints/final.safetensors": LINEAR},
            "transc",
        ),
        (
            {"hyperparams.json": LLAMA_SCOPE | {"norm_activation": "x"}, "checkpoints/final.safetensors": LINEAR},
            "norm_",
        ),
        ({"sae.pt": OPENAI | {"activation": "Identity"}}, "Identity"),
        ({"sae.pt": LINEAR | {"threshold": B}}, "unknown layout"),
        ({"sae.pt": B}, "cannot be read"),
        ({"model.safetensors": LENS}, "no SAE in a known format"),
    ],
)
def test_what_cannot_be_read_faithfully_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_sae(written(tmp_path, files))
    assert refusal.value.file == str(tmp_path)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["sae.pt", "params.npz"])
def test_a_file_that_holds_code_is_refused_and_the_code_does_not_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(written(tmp_path, {name: LENS | {"threshold": MakesFolder()}}))

    with pytest.raises(InputError, match="would run code"):
        load_sae(name)
    assert not Path("ran").exists()


def test_a_hub_id_and_subfolder_fetch_only_that_sae(tmp_path, monkeypatch):
    repository = {
        f"layer_{layer}/width_16k/average_l0_9/params.npz": LENS | {"threshold": torch.ones(12)} for layer in (1, 12)
    }
    written(tmp_path, repository)
    info, fetched = (
        SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=name) for name in repository]),
        set(),
    )
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: fetched.add(name) or tmp_path / name)

    sae = load_sae("owner/gemma-scope-2b-pt-res", subfolder="layer_1")

    assert fetched == {"layer_1/width_16k/average_l0_9/params.npz"}
    assert sae.conventions.site == "blocks.1.hook_resid_post"
