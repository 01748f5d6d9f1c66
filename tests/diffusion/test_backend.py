"""The back end's promises: paired noise, exact edits, no trace of the batch, and no score from a broken picture."""

import numpy as np
import pytest
import tiny_pipelines as tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from defeater.backends.diffusion import prefix, renderer
from defeater.backends.diffusion.memo import Memo
from defeater.backends.interface import UNSTEERED, Activations, Add, Arm, Clamp, Damage, Exhibit, Latents, Score
from defeater.errors import InputError
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.study.diffusion import ClipContrast, ImageClassifier
from defeater.study.item import Item
from defeater.study.positions import Region

ITEMS = [Item(name, f"a photo of a {name}") for name in ("dog", "cat", "seal")]
CLIP = ClipContrast(source="clip", target="open", contrast="closed")
CLASSIFIER = ImageClassifier(source="classifier", target="ship", contrast=1)
SITE = "down_blocks.2.attentions.1"
VECTOR = np.linspace(-9, 9, 16, dtype=np.float32)
PUSH = Arm("push", (Add(SITE, "all", VECTOR),))
# An 8-bit level here and there, which is all that another batch size may move.
ROUNDING = 0.03


@pytest.fixture(scope="module")
def sdxl(opened):
    return opened("sdxl", steps=2)


def calls_of(module):
    """Grows by the batch size whenever the module really runs."""
    sizes = []
    module.register_forward_hook(lambda _module, _given, output: sizes.append(len(output)))
    return sizes


def test_every_arm_and_batch_mate_starts_from_the_seeds_own_noise(opened):
    backend = opened("sd", scheduler="DDIMScheduler", height=16, width=16, shared_noise=True)
    arms = [UNSTEERED, Arm("push", (Add("mid_block", "all", VECTOR),))]

    (noise,) = backend.measure(ITEMS, arms, [Activations("conv_in:input", "all")], [0, 1])

    expected = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))[0].flatten(1).T
    assert expected[0, 0] == pytest.approx(-1.1258, abs=1e-4)
    np.testing.assert_array_equal(noise[:, :, 0], np.broadcast_to(expected, (2, 3, 64, 4)))
    assert not np.allclose(noise[:, :, 1], noise[:, :, 0])


def test_unconditional_items_differ_by_name_and_by_seed(opened):
    (pictures,) = opened("ddpm").measure(ITEMS, [UNSTEERED], [Exhibit(CLASSIFIER)], [0, 1])

    assert len(np.unique(pictures.reshape(6, -1), axis=0)) == 6


def test_a_zero_edit_changes_nothing_though_each_step_draws_noise(opened):
    zero = Arm("zero", (Add(SITE, Region(steps=(1,)), 0 * VECTOR),))

    pictures, scores = opened("sdxl", steps=3).measure(ITEMS, [UNSTEERED, zero], [Exhibit(CLIP), Score(CLIP)])

    np.testing.assert_array_equal(pictures[0], pictures[1])
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-4)


def test_a_score_does_not_depend_on_the_other_items_arms_or_seeds(sdxl, opened):
    (together,) = sdxl.measure(ITEMS, [UNSTEERED, PUSH], [Score(CLIP)], [0, 5])

    (alone,) = opened("sdxl", steps=2).measure(ITEMS[2:], [PUSH], [Score(CLIP)], [5])

    assert alone[0, 0, 0] == pytest.approx(together[1, 2, 1], abs=ROUNDING)
    assert np.ptp(together) > 20 * ROUNDING


@pytest.mark.parametrize(
    "site",
    [
        "conv_in",
        "time_embedding",
        "down_blocks.1.resnets.0.conv1:input",
        "down_blocks.1.attentions.0.transformer_blocks.0",
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_k",
        "mid_block.resnets.1:update",
        "up_blocks.0.resnets.0.norm2",
    ],
)
def test_an_edit_lands_on_its_window_at_its_step_and_nowhere_else(opened, site):
    backend = opened("sdxl", steps=2, guidance=2.0)
    grid, written = backend._sites.grid(site), site.removesuffix(":update")
    rows, columns = range(grid.rows // 2, grid.rows), range(-(-grid.columns // 2))
    region = Region(rows=(rows[0], rows[-1]), columns=(0, columns[-1]), steps=(1,))
    vectors = np.random.default_rng(0).standard_normal((2, len(rows) * len(columns), grid.width), np.float32)
    arms = [UNSTEERED, Arm("edit", (Add(site, region, vectors),))]

    (seen,) = backend.measure(ITEMS[:2], arms, [Activations(written, "all")])
    proof = backend.prove(ITEMS[:2], arms, [Score(CLIP)])

    expected = np.zeros((2, 2, grid.rows, grid.columns, grid.width))
    expected[:, 1, rows[0] :, : len(columns)] = vectors.reshape(2, len(rows), len(columns), -1)
    np.testing.assert_allclose((seen[1] - seen[0]).reshape(expected.shape), expected, atol=1e-4)
    assert proof.path == "split"


def test_a_trace_reads_the_output_and_the_update_and_stops_there(opened):
    pipeline, seen = tiny.sdxl(), []
    backend = opened("handed over", pipeline=pipeline, shared_noise=True)
    later = calls_of(backend._sampler.unet.conv_out)
    module = pipeline.unet.get_submodule(SITE)
    module.register_forward_hook(lambda _, given, output: seen.extend((output[0], output[0] - given[0])))
    pipeline(ITEMS[1].prompt, num_inference_steps=1, guidance_scale=0, generator=torch.Generator().manual_seed(7))

    traces = list(backend.trace(ITEMS, [SITE, f"{SITE}:update"], Region(rows=(1, 2)), [0, 7]))

    assert [(trace.item, trace.seed) for trace in traces] == [(item, seed) for item in range(3) for seed in (0, 7)]
    assert traces[3].labels[5] == "step 0, row 2, column 1"
    for ours, theirs in zip(traces[3].activations, seen, strict=True):
        torch.testing.assert_close(ours, theirs[0, :, 1:3].flatten(1).T, atol=1e-3, rtol=0)
    assert not later


def test_a_batch_top_k_ablation_selects_within_each_whole_picture(sdxl):
    identity, zeros = torch.eye(16), torch.zeros(16)
    sae = Dictionary(identity, zeros, identity, zeros, Conventions("test", "batchtopk", k=2))
    ablate = Clamp(SITE, Region(rows=(0, 1), steps=(0,)), Latents(sae, tuple(range(16))), np.zeros(16, np.float32))

    (seen,) = sdxl.measure(ITEMS, [UNSTEERED, Arm("ablate", (ablate,))], [Activations(SITE, Region(steps=(0,)))])

    for before, after in zip(*seen[:, :, 0], strict=True):
        removed = before >= np.sort(before, axis=None)[-2 * 16]
        removed[8:] = False
        assert removed.any()
        np.testing.assert_allclose(after, np.where(removed, 0, before), atol=1e-4)


def test_what_precedes_the_edit_runs_once_a_picture_across_calls(opened):
    backend = opened("sdxl", steps=3)
    late = Arm("late", (Add(SITE, Region(steps=(2,)), VECTOR),))
    backend.width(SITE)
    unet = backend._sampler.unet
    before, after = calls_of(unet.down_blocks[0].resnets[0].conv1), calls_of(unet.mid_block.resnets[0].conv1)

    backend.measure(ITEMS, [UNSTEERED, late], [Score(CLIP)])
    backend.measure(ITEMS, [late, late], [Score(CLIP)])

    assert sum(before) == 3 * 3
    assert sum(after) == 3 * (2 + 4)


def test_a_wrong_short_cut_is_caught_and_dropped(opened, monkeypatch):
    backend = opened("sdxl")
    (right,) = backend.measure(ITEMS, [PUSH], [Score(CLIP)])
    join = prefix._join
    monkeypatch.setattr(prefix, "_join", lambda *pictures: join(*reversed(pictures)))

    proof = backend.prove(ITEMS, [PUSH], [Score(CLIP)])

    assert proof.path == "plain"
    np.testing.assert_allclose(backend.measure(ITEMS, [PUSH], [Score(CLIP)])[0], right, atol=ROUNDING)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("source", "metric", "part"),
    [("sdxl", CLIP, "vae.decoder.conv_out"), ("sdxl", CLIP, "unet.conv_out"), ("ddpm", CLASSIFIER, "unet.conv_out")],
)
def test_one_bad_value_leaves_its_picture_without_a_score(opened, source, metric, part, fault):
    """The clamp would make infinity white, DDIM's clipping would hide it, and 8 bits would make NaN black."""
    backend = opened(source, scheduler="DDIMScheduler")
    network, _, path = part.partition(".")

    def spoil(_module, _given, output):
        output[1, 0, 0, 0] = fault

    getattr(backend._sampler, network).get_submodule(path).register_forward_hook(spoil)

    readings = backend.measure(ITEMS, [UNSTEERED], [Score(metric), Damage("pixels", metric)])

    assert [np.isnan(reading).ravel().tolist() for reading in readings] == [[False, True, False]] * 2


def test_a_dose_that_overflows_half_precision_gives_no_score(opened):
    backend = opened("half", variant="fp16", dtype="float16")

    (scores,) = backend.measure(ITEMS[:1], [UNSTEERED, Arm("huge", (Add(SITE, "all", 1e5 * VECTOR),))], [Score(CLIP)])

    assert np.isnan(scores).ravel().tolist() == [False, True]


@pytest.mark.parametrize("part", ["unet.conv_out", "unet.conv_in", "vae.decoder"])
def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(sdxl, opened, part):
    (expected,) = sdxl.measure(ITEMS, [UNSTEERED, PUSH], [Score(CLIP)])
    backend, room = opened("sdxl", steps=2), [2]
    network, _, path = part.partition(".")

    def allocate(_module, given):
        if len(given[0]) > room[0]:
            raise torch.OutOfMemoryError

    getattr(backend._sampler, network).get_submodule(path).register_forward_pre_hook(allocate)

    np.testing.assert_allclose(backend.measure(ITEMS, [UNSTEERED, PUSH], [Score(CLIP)])[0], expected, atol=ROUNDING)
    room[0] = 0
    with pytest.raises(InputError, match="does not fit"):
        backend.measure(ITEMS, [PUSH], [Score(CLIP)])


def test_an_interrupt_leaves_nothing_behind(sdxl, monkeypatch):
    (before,) = sdxl.measure(ITEMS, [UNSTEERED], [Score(CLIP)])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(renderer, "editor", lambda *_: interrupt)
        sdxl.measure(ITEMS, [PUSH], [Score(CLIP)])

    np.testing.assert_array_equal(sdxl.measure(ITEMS, [UNSTEERED], [Score(CLIP)])[0], before)


def test_a_pipeline_that_is_handed_over_neither_marks_pictures_nor_is_changed(opened):
    pipeline = tiny.sdxl()
    (clean,) = opened("handed over", pipeline=pipeline).measure(ITEMS, [PUSH], [Exhibit(CLIP)])
    pipeline.watermark = pipeline.safety_checker = "would fail if it were called"
    pipeline.unet.train()

    (same,) = opened("handed over", pipeline=pipeline).measure(ITEMS, [PUSH], [Exhibit(CLIP)])
    opened("handed over", pipeline=pipeline, decoder_dtype="bfloat16")

    np.testing.assert_array_equal(same, clean)
    assert pipeline.unet.training
    assert pipeline.vae.dtype == torch.float32


def test_the_declared_tf32_holds_while_measuring_and_no_longer(opened):
    backend, seen = opened("ddpm", tf32="off"), []
    switch = torch.backends.cudnn.conv
    backend._sampler.unet.register_forward_pre_hook(lambda *_: seen.append(switch.fp32_precision))

    backend.measure(ITEMS, [UNSTEERED], [Exhibit(CLASSIFIER)])

    assert [*seen, switch.fp32_precision] == ["ieee", "tf32"]


@pytest.mark.parametrize(("source", "metric", "site"), [("sdxl", CLIP, SITE), ("ddpm", CLASSIFIER, "up_blocks.0")])
def test_the_gradient_predicts_a_small_push(opened, source, metric, site):
    backend, region, seeds = opened(source, steps=2), Region(rows=(1, 3)), range(5)
    slope = backend.gradient(ITEMS, site, region, metric, seeds)
    step = 0.5 * slope / np.linalg.norm(slope)
    arms = [Arm(str(sign), (Add(site, region, sign * step),)) for sign in (1, -1)]

    (scores,) = backend.measure(ITEMS, arms, [Score(metric)], seeds)

    # The pictures are rounded to 8 bits, which the gradient ignores.
    assert (scores[0] - scores[1]).mean() / 2 == pytest.approx(slope @ step, rel=0.2)


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 9), max_size=6), max_size=8), st.integers(0, 5))
def test_the_memo_answers_rightly_within_its_bytes(requests, room):
    memo = Memo(4 * room)
    for keys in requests:
        values = memo.fetch("topic", keys, lambda new: [torch.tensor(float(key)) for key in new])

        assert [float(value) for value in values] == keys
        assert len(memo._kept) <= room
