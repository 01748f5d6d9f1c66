"""Which files are fetched, and what is refused with its cause."""

import json
import shutil
import sys

import pytest
import tiny_pipelines as tiny
from safetensors.torch import load_file, save_file

from defeater.backends.diffusion import model_files, open_backend, scorer_files
from defeater.backends.interface import UNSTEERED, Damage, Exhibit, Resources, Score
from defeater.errors import InputError
from defeater.study.diffusion import ClipContrast, DiffusionSpec, ImageClassifier
from defeater.study.item import Item
from defeater.study.language import Contrast
from defeater.study.positions import Region

ITEMS = [Item("dog", "a dog")]
CLIP = ClipContrast(source="clip", target="open", contrast="closed")


def classifier(target, contrast=()):
    return Score(ImageClassifier(source="classifier", target=target, contrast=contrast))


@pytest.fixture(scope="module")
def sdxl(opened):
    return opened("sdxl")


def test_only_the_declared_variant_is_fetched():
    needed = [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "text_encoder/config.json",
        "text_encoder/model.fp16-00001-of-00002.safetensors",
        "text_encoder/model.fp16-00002-of-00002.safetensors",
        "text_encoder/model.safetensors.index.fp16.json",
        "tokenizer/merges.txt",
        "unet/config.json",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]
    spare = [
        "pipeline.py",
        "safety_checker/model.fp16.safetensors",
        "sd_xl_turbo_1.0_fp16.safetensors",
        "text_encoder/model.safetensors",
        "unet/diffusion_pytorch_model.fp16.bin",
        "unet/diffusion_pytorch_model.safetensors",
        "unet/model.onnx_data",
        "vae_decoder/config.json",
    ]

    assert model_files(DiffusionSpec(source="x", steps=1, variant="fp16"), spare + needed) == needed
    with pytest.raises(InputError, match="no weights of the variant 'bf16'"):
        model_files(DiffusionSpec(source="x", steps=1, variant="bf16"), spare + needed)


def test_a_scorer_needs_one_copy_of_its_weights_and_its_processor():
    needed = ["config.json", "model.safetensors", "preprocessor_config.json"]

    assert scorer_files(CLIP, [*needed, "open_clip_model.safetensors", "pytorch_model.bin"]) == needed
    with pytest.raises(InputError, match="preprocessor_config"):
        scorer_files(CLIP, needed[:2])


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    spec = DiffusionSpec(source="x", steps=1)

    for start in (lambda: model_files(spec, []), lambda: open_backend(spec, Resources({}))):
        with pytest.raises(InputError, match=r"pip install .*\[diffusion\]"):
            start()


@pytest.mark.parametrize(
    ("site", "positions", "cause"),
    [
        ("mid_blok", "all", "Did you mean 'mid_block'"),
        ("mid_block:outptu", "all", "no view"),
        ("down_blocks", "all", "runs 0 times"),
        ("mid_block.resnets.0.nonlinearity", "all", "runs .* times"),
        ("conv_in:update", "all", "no update"),
        ("time_proj:input", "all", "not a batch of activations"),
        ("mid_block", "last", "name tokens"),
        ("mid_block", Region(rows=(0, 4)), "from 0 to 3"),
        ("mid_block", Region(columns=(2, 1)), "columns 2 to 1"),
        ("mid_block", Region(steps=(1,)), "from 0 to 0"),
        ("mid_block", Region(steps=()), "one or more steps"),
    ],
)
def test_bad_sites_and_positions(sdxl, site, positions, cause):
    with pytest.raises(InputError, match=cause):
        sdxl.check(ITEMS, positions, [], site)


@pytest.mark.parametrize(
    ("readout", "cause"),
    [
        (Score(Contrast()), "reads text"),
        (Damage("kl", CLIP), "no log-probabilities"),
        (Damage("subject", classifier("ship").metric), "needs a CLIP metric"),
        (Score(CLIP.model_copy(update={"contrast": ("open",)})), "every score is 0"),
        (Score(CLIP.model_copy(update={"target": ("x" * 76,)})), "78 tokens"),
        (Score(CLIP.model_copy(update={"source": "classifier"})), "not a CLIP model"),
        (classifier("shipp"), "Did you mean 'ship'"),
        (classifier("crane"), r"names the classes \[2, 3\]"),
        (classifier(4), "no class 4"),
        (classifier("ship", "boat"), "none in common"),
        (classifier([0, 1, 2, 3]), "at least one class out"),
    ],
)
def test_bad_readouts(sdxl, readout, cause):
    with pytest.raises(InputError, match=cause):
        sdxl.check(ITEMS, "all", [readout], "mid_block")


def test_a_prompt_that_the_pipeline_would_cut_short_is_refused_by_name(sdxl):
    assert sdxl.check([Item("fits", "x" * 75)], "all", [], "unet.down_blocks[2].attentions[1]") == []
    with pytest.raises(InputError, match="item long has 78 tokens"):
        sdxl.check([Item("long", "x" * 76)], "all", [], "mid_block")


@pytest.mark.parametrize(
    ("source", "keys", "cause"),
    [
        ("ddpm", {"shared_noise": True}, "the same picture"),
        ("ddpm", {"guidance": 2.0}, "guided"),
        ("ddpm", {"height": 15}, "multiples of 2"),
        ("ddpm", {"scheduler": "DPMSolverSDEScheduler"}, "not supported"),
        ("ddpm", {"scheduler": "PNDMScheduler", "steps": 2}, "cannot make 2 steps"),
        ("ddpm", {"scheduler": "LCMScheduler", "timestep_spacing": "trailing", "steps": 99}, "cannot make 99 steps"),
        ("half", {}, "could not be loaded"),
    ],
)
def test_bad_settings(opened, source, keys, cause):
    with pytest.raises(InputError, match=cause):
        opened(source, **keys)


def test_a_pipeline_in_another_dtype_is_refused(opened):
    with pytest.raises(InputError, match="declares float16"):
        opened("handed over", pipeline=tiny.ddpm(), dtype="float16")


def test_cuda_noise_is_never_replaced_by_other_noise(opened):
    backend = opened("ddpm", generator="cuda")

    assert "CUDA" in backend.check(ITEMS, "all", [], "mid_block")[0]
    with pytest.raises(InputError, match='generator = "cpu"'):
        backend.measure(ITEMS, [UNSTEERED], [Exhibit(CLIP)])


def drop_a_tensor(folder):
    path = folder / "unet" / "diffusion_pytorch_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "conv_in.bias"}, path)


def name_own_code(folder):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"unet": ["my_unet", "MyUNet"]}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (drop_a_tensor, "could not be loaded"),
        (name_own_code, "'MyUNet' is not supported"),
        (lambda folder: (folder / "tokenizer" / "tokenizer.json").unlink(), "no vocabulary"),
    ],
)
def test_a_damaged_repository(folders, tmp_path, damage, cause):
    damage(shutil.copytree(folders["sd"], tmp_path / "sd"))

    with pytest.raises(InputError, match=cause):
        open_backend(DiffusionSpec(source="sd", steps=1), Resources({"sd": tmp_path / "sd"}, "cpu"))
