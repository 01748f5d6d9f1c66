"""The two templates, from `init` to a verified verdict."""

import csv
import io
import re
import shutil

import diffusers
import mouth_study
import numpy as np
import pytest
import stock_pipelines as stock
import tiny_pipelines as tiny
import torch
from PIL import Image

import defeater
from defeater.record.measurement import read_measurement
from defeater.record.record import Record
from defeater.study.load import parse_study, read_toml


def shorten(folder, **lines):
    for split, count in lines.items():
        path = folder / f"{split}.txt"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.fixture(scope="module")
def mouth(tmp_path_factory):
    """With fewer prompts, and an SAE that was fitted to the block's update."""
    weights = tmp_path_factory.mktemp("mouth")
    mouth_study.save_tiny_weights(weights)
    folder = mouth_study.start(weights, side=64)
    shorten(folder, test=2, calibration=1, reference=2)
    mouth_study.fit_sae(folder, view=":update", steps=100, batch=64)
    defeater.freeze(folder, device="cpu")
    return folder, defeater.run(folder, device="cpu")


def test_the_mouth_template_states_the_preregistration(tmp_path):
    folder = defeater.init(tmp_path, "sdxl-mouth")
    study = parse_study(read_toml(folder / "study.toml"))
    prompts = {split: [item.prompt for item in items] for split, items in study.read_items(folder).items()}
    model, steer, rule, controls = study.model, study.steer, study.rule, study.controls

    assert [part.revision[:8] for part in (model, study.sae, study.metric)] == ["71153311", "832a4656", "1c2b8495"]
    assert (model.height, model.width, model.steps, model.guidance) == (512, 512, 1, 0)
    assert (model.dtype, model.decoder_dtype, model.generator, model.shared_noise) == (
        "float16",
        "float32",
        "cuda",
        True,
    )
    assert (study.feature.latents, steer.positions.rows, steer.positions.columns) == ((7446,), (4, 11), (4, 11))
    assert (steer.doses, steer.seeds) == ((0.5, 1, 2), (0, 1, 2, 3, 4))
    assert (controls.count, controls.seed, controls.planted_seed) == (20, 12345, 777)
    assert (rule.name, rule.min_effect, rule.min_seed_effect, rule.max_collateral) == ("classic", 2, 1, 5)
    assert {split: len(texts) for split, texts in prompts.items()} == {"calibration": 5, "test": 20, "reference": 30}
    assert "a photo of a eagle" in prompts["test"]


def test_the_mouth_study_gives_the_pictures_and_effects_of_the_stock_pipeline(mouth):
    folder, verdict = mouth
    record, prompt, seed = Record(folder), "a photo of a cat", 3
    chosen, load = record.sealed().choices, record.read("load")
    column = torch.load(folder / "../sae" / mouth_study.SAE_FILE)["decoder.weight"][:, 7446]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder / "../model", variant="fp16", torch_dtype=torch.float32
    )
    images = []
    for dose in (0, chosen["dose"]):
        vector = dose * load["norm"] * column / column.norm()
        with stock.adding(pipeline.unet.down_blocks[2].attentions[1], vector, slice(4, 12), slice(4, 12)):
            noise = torch.Generator().manual_seed(seed)
            images += pipeline(prompt, num_inference_steps=1, guidance_scale=0, generator=noise).images
    kept = read_measurement(record, "test-1").values["exhibit"][:2, 1, seed]
    pictures = [Image.open(folder / path) for path in kept]
    texts = [f"a photo of an animal with its mouth {how}" for how in ("wide open", "closed")]
    wide, closed, subject = np.diff(stock.Clip(folder / "../scorer").percent(images, [*texts, prompt]), axis=0)[0]
    defeater.export(folder, table := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(table.getvalue())))
    (row,) = (row for row in rows if (row["role"], row["item"], row["seed"]) == ("feature", "test-2", str(seed)))

    assert chosen["site"] == "down_blocks.2.attentions.1:update"
    assert verdict.outcome.value == "FAIL" and "P1" in verdict.failed
    assert len(rows) == 22 * 2 * 5
    # Another batch size moves a level here and there, and with it the last digits of a cosine.
    assert (
        np.abs(np.array(pictures, int) - np.array(images)).mean()
        < 0.1
        < np.abs(np.diff(np.array(images, int), axis=0)).mean()
    )
    assert float(row["effect"]) == pytest.approx(wide - closed, abs=0.03)
    assert float(row["collateral"]) == pytest.approx(-subject, abs=0.03)


def test_a_changed_picture_breaks_the_record(mouth, tmp_path):
    folder = shutil.copytree(mouth[0].parent, tmp_path / "copy") / "study"
    defeater.verify(folder)
    Image.new("RGB", (64, 64)).save(folder / read_measurement(Record(folder), "test-2").values["exhibit"][0, 0, 0])

    with pytest.raises(defeater.ChangedError):
        defeater.verify(folder)


def test_an_exploratory_run_over_the_whole_grid_leaves_the_verdict(mouth, tmp_path):
    folder = shutil.copytree(mouth[0].parent, tmp_path / "copy") / "study"
    settings = ["feature.latents=[4045]", "steer.positions=all", "steer.doses=[4.0]", "controls.count=1"]

    explored = defeater.run_exploratory(folder, settings, device="cpu")

    assert (explored.details["feature"]["latents"], explored.details["dose"]) == ([4045], 4)
    assert "exploratory" in str(explored.as_json()).lower()
    assert defeater.run(folder).as_json() == mouth[1].as_json()


@pytest.fixture
def cifar(tmp_path):
    folder = defeater.init(tmp_path / "study", "cifar")
    blocks = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D")}
    tiny.save_flat(tiny.ddpm(sample_size=8, block_out_channels=(16, 8, 8), **blocks), tmp_path / "model")
    tiny.save_classifier(tmp_path / "scorer")
    text = (folder / "study.toml").read_text()
    text = text.replace("google/ddpm-cifar10-32", "../model").replace("microsoft/resnet-18", "../scorer")
    text = re.sub(r"(?s)target = \[.*?\]", 'target = "ship"', text)
    (folder / "study.toml").write_text(
        text.replace("steps = 600", "steps = 300").replace("width = 512", "width = 128").replace("24576", "2048")
    )
    shorten(folder, test=4, discovery=8)
    return folder


def test_the_cifar_template_trains_selects_and_judges(cifar):
    defeater.freeze(cifar, device="cpu")
    verdict = defeater.run(cifar, device="cpu")

    assert verdict.outcome.value == "FAIL" and "P1" in verdict.failed
    assert Record(cifar).read("unit")["candidates"][0]["top"][0]["token"].startswith("step 3,")
    defeater.verify(cifar)


def test_under_the_strict_rule_the_gradient_is_the_positive_control(cifar):
    text = (cifar / "study.toml").read_text().replace('"classic"', '"strict"').replace("seeds = [0, 1]", "seeds = [0]")
    (cifar / "study.toml").write_text(text)
    (cifar / "test.txt").write_text("".join(f"picture {number}\n" for number in range(60)))
    defeater.freeze(cifar, device="cpu")

    defeater.run(cifar, device="cpu")

    scores = read_measurement(Record(cifar), "test-1")
    rise = scores.of("score", "positive") - scores.of("score", "unsteered")
    assert rise.mean() > 3 * rise.std() / np.sqrt(rise.size)
