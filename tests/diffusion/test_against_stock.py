"""Pictures and scores equal those of the stock pipelines with a forward hook."""

import diffusers
import numpy as np
import pytest
import stock_pipelines as stock
import tiny_pipelines as tiny
import torch
import transformers

from defeater.backends.diffusion.sampler import Cell, own_seed
from defeater.backends.interface import UNSTEERED, Add, Arm, Damage, Exhibit, Score
from defeater.study.diffusion import ClipContrast, ImageClassifier
from defeater.study.item import Item
from defeater.study.positions import Region

ITEMS = [Item("dog", "a photo of a dog"), Item("eagle", "an eagle")]
SEEDS = (0, 3)
CLIP = ClipContrast(source="clip", target="mouth open", contrast="mouth closed")
CLASSIFIER = ImageClassifier(source="classifier", target="boat")
WINDOW = {"rows": slice(1, 3), "columns": slice(0, 3)}


def steer(backend, site, steps, readouts):
    vector = 20 * np.random.default_rng(0).standard_normal(backend.width(site), np.float32)
    arm = Arm("feature", (Add(site, Region(rows=(1, 2), columns=(0, 2), steps=steps), vector),))
    return vector, backend.measure(ITEMS, [UNSTEERED, arm], readouts, SEEDS)


def one_by_one(pipeline, site, vector, steps, seed_of, prompted=True, **options):
    """`[arm, item, seed]` flattened, each picture made alone."""
    pipeline.set_progress_bar_config(disable=True)
    for added in (0 * vector, vector):
        for item in ITEMS:
            for seed in SEEDS:
                generator = torch.Generator().manual_seed(seed_of(Cell(item.prompt, seed)))
                with stock.adding(pipeline.unet.get_submodule(site), added, steps=steps, **WINDOW):
                    yield pipeline(*[item.prompt][:prompted], generator=generator, **options).images[0]


def assert_same_pictures(ours, theirs, most=1, share=0.01):
    # Another batch size moves the last digit, which now and then rounds to the next level.
    gaps = np.abs(ours.reshape(-1, *ours.shape[3:]).astype(int) - np.stack(theirs))
    assert gaps.max() <= most
    assert (gaps > 0).mean() <= share
    assert np.abs(ours[1].astype(int) - ours[0]).max() > 5 * most, "the edit must show"


@pytest.mark.parametrize(
    ("source", "site", "steps", "keys"),
    [
        ("sdxl", "down_blocks.2.attentions.1", None, {"steps": 1}),
        ("sdxl", "up_blocks.0.resnets.1", (1, 2), {"steps": 4}),
        ("sdxl", "mid_block", (0,), {"steps": 2, "guidance": 4.0, "height": 40, "width": 24}),
        ("sd", "down_blocks.1.attentions.0", (2,), {"steps": 3, "guidance": 7.5, "negative_prompt": "blurry"}),
        ("sd", "down_blocks.0", (1,), {"steps": 3, "scheduler": "DPMSolverMultistepScheduler"}),
    ],
)
def test_prompted_pipelines(opened, folders, source, site, steps, keys):
    backend = opened(source, shared_noise=True, **keys)
    vector, (pictures, score, damage) = steer(
        backend, site, steps, [Exhibit(CLIP), Score(CLIP), Damage("subject", CLIP)]
    )

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders[source])
    if "scheduler" in keys:
        pipeline.scheduler = getattr(diffusers, keys["scheduler"]).from_config(pipeline.scheduler.config)
    options = {key: keys.get(key) for key in ("height", "width", "negative_prompt")}
    options |= {"num_inference_steps": keys["steps"], "guidance_scale": keys.get("guidance", 0)}
    images = list(one_by_one(pipeline, site, vector, steps, lambda cell: cell.seed, **options))
    cosines = stock.Clip(folders["clip"]).percent(images, ["mouth open", "mouth closed", *(i.prompt for i in ITEMS)])

    assert_same_pictures(pictures, images)
    np.testing.assert_allclose(score.ravel(), cosines[:, 0] - cosines[:, 1], atol=0.03)
    np.testing.assert_allclose(-damage.ravel(), cosines[range(8), [2, 2, 3, 3] * 2], atol=0.03)


def test_half_precision_with_the_decoder_upcast_is_the_stock_picture_to_the_bit(opened, folders):
    site = "down_blocks.2.attentions.1"
    backend = opened("half", variant="fp16", dtype="float16", shared_noise=True)
    vector = np.linspace(-3, 3, 16, dtype=np.float32)
    arm = Arm("feature", (Add(site, Region(rows=(1, 2), columns=(0, 2)), vector),))
    (ours,) = backend.measure(ITEMS[:1], [arm], [Exhibit(CLIP)], [4])

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders["half"], variant="fp16", torch_dtype=torch.float16)
    with stock.adding(pipeline.unet.get_submodule(site), vector, **WINDOW):
        options = {"num_inference_steps": 1, "guidance_scale": 0, "generator": torch.Generator().manual_seed(4)}
        theirs = pipeline(ITEMS[0].prompt, **options).images[0]

    assert backend.conditions()["decoder_dtype"] == "float32"
    np.testing.assert_array_equal(ours[0, 0, 0], theirs)


def test_a_distilled_model_takes_its_guidance_as_an_input(opened):
    pipeline = tiny.stable_diffusion(time_cond_proj_dim=6)
    pipeline.scheduler = diffusers.LCMScheduler.from_config(pipeline.scheduler.config)
    backend = opened("handed over", steps=2, guidance=8.0, pipeline=pipeline)
    vector, (pictures,) = steer(backend, "up_blocks.0", (0,), [Exhibit(CLIP)])

    images = one_by_one(pipeline, "up_blocks.0", vector, (0,), own_seed, num_inference_steps=2, guidance_scale=8.0)

    assert_same_pictures(pictures, list(images))


@pytest.mark.parametrize("scheduler", [None, "DDIMScheduler"])
def test_unconditional_pipelines_with_a_classifier(opened, folders, scheduler):
    backend, site = opened("ddpm", steps=4, scheduler=scheduler), "up_blocks.0.attentions.1"
    readouts = [Exhibit(CLASSIFIER), Score(CLASSIFIER), Damage("pixels", CLASSIFIER)]
    vector, (pictures, score, damage) = steer(backend, site, (1, 2), readouts)

    pipeline = (diffusers.DDIMPipeline if scheduler else diffusers.DDPMPipeline).from_pretrained(folders["ddpm"])
    images = list(one_by_one(pipeline, site, vector, (1, 2), own_seed, prompted=False, num_inference_steps=4))
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folders["classifier"])
    model = transformers.ResNetForImageClassification.from_pretrained(folders["classifier"])
    chance = model(**processor(images, return_tensors="pt")).logits.softmax(1)[:, 0].detach().numpy()
    levels = np.stack(images).reshape(2, 4, -1) / 255

    assert_same_pictures(pictures, images)
    np.testing.assert_allclose(score.ravel(), np.log(chance / (1 - chance)), atol=1e-3)
    np.testing.assert_allclose(damage.reshape(2, 4), np.sqrt(((levels - levels[0]) ** 2).mean(2)), atol=5e-4)
