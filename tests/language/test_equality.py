"""Both paths against hooks written by hand, on tiny random models."""

import by_hand
import numpy as np
import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from defeater import LanguageModel
from defeater.backends.interface import UNSTEERED, Activations, Add, Arm, Clamp, Damage, Latents, LogProbs, Score
from defeater.backends.language import runner
from defeater.sae.dictionary import Conventions, Dictionary
from defeater.study.item import Item
from defeater.study.language import Contrast

# The first outruns the sliding windows, which hold 4 tokens.
PROMPTS = ["The dog saw a cat in the old house and a bird", "My cat is", "She opened the door and saw a"]
ITEMS = [Item(str(index), prompt) for index, prompt in enumerate(PROMPTS)]
ANSWERS = [" cat", " hippo", " hippie", " cat and a very old red dog"]
CLOSE = {"atol": 1e-4, "rtol": 0}  # float32 sums in another order

pytestmark = pytest.mark.usefixtures("on_path")


def vectors(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 32)).astype(np.float32)


def ids_of(lm, text):
    return lm.tokenizer(text)["input_ids"]


@pytest.mark.parametrize("positions", ["last", "all", (0, -2)])
@pytest.mark.parametrize("architecture", tiny.SETTINGS)
def test_sweep_equals_hooks(build, architecture, positions):
    lm = build(architecture)
    site = by_hand.blocks(lm.model)[1]

    found = lm.sweep(PROMPTS, site, vectors(2), positions, answers=ANSWERS)

    assert_allclose(
        found, by_hand.sweep(lm.model, lm.tokenizer, PROMPTS, site, vectors(2), positions, ANSWERS), **CLOSE
    )


@pytest.mark.parametrize("positions", ["last", "all"])
@pytest.mark.parametrize("site", ["wte", "h.0", "h.1.attn", "h.2", "h.3.mlp", "h.3", "ln_f"])
def test_every_depth_of_site_equals_hooks(lm, site, positions):
    job = PROMPTS, f"transformer.{site}", vectors(2), positions

    assert_allclose(
        lm.sweep(*job, answers=ANSWERS[:2]), by_hand.sweep(lm.model, lm.tokenizer, *job, ANSWERS[:2]), **CLOSE
    )


@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
def test_a_prefix_that_is_nearly_the_whole_prompt_equals_hooks(build, architecture):
    lm = build(architecture)
    prompts = ["".join(f" {word}" for word in (2 * tiny.WORDS)[start:110]) for start in (0, 9)]
    job = prompts, by_hand.blocks(lm.model)[1], vectors(2), "last"

    assert_allclose(
        lm.sweep(*job, answers=ANSWERS[:2]), by_hand.sweep(lm.model, lm.tokenizer, *job, ANSWERS[:2]), **CLOSE
    )


@settings(derandomize=True, max_examples=15, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.integers(2, 12), min_size=1, max_size=4),
    positions=st.sampled_from(["last", "all", (0,), (1,), (-2, -1)]),
    block=st.integers(0, 3),
    batch=st.sampled_from([1, 20, 1000]),
)
def test_no_number_depends_on_its_batch(build, monkeypatch, lengths, positions, block, batch):
    lm, rng = build("mistral"), np.random.default_rng(lengths)
    monkeypatch.setattr(runner.Runner, "tokens", lambda _: batch)
    prompts = ["".join(f" {word}" for word in rng.choice(tiny.WORDS, length)) for length in lengths]
    job = prompts, f"model.layers.{block}", vectors(3), positions

    assert_allclose(
        lm.sweep(*job, answers=ANSWERS[:2]), by_hand.sweep(lm.model, lm.tokenizer, *job, ANSWERS[:2]), **CLOSE
    )


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_scores_and_damages_of_one_call(build, architecture):
    lm = build(architecture)
    site, [vector] = by_hand.blocks(lm.model)[1], vectors(1)
    items = [*ITEMS[:2], Item("own", PROMPTS[2], target=(" bird", " fish"))]
    metrics = [
        Contrast(target=(" dog", " cat"), contrast=(" car",)),
        Contrast(target=(" hippo",), contrast=(" hippie",)),
    ]
    metrics.append(Contrast(target=(" dog",)))
    readouts = [
        *map(Score, metrics),
        Damage("kl", metrics[0], "all"),
        Damage("kl", metrics[0]),
        Damage("loss", metrics[0]),
    ]

    found = lm.measure(items, [UNSTEERED, Arm("edit", (Add(site, "all", vector),))], readouts, seeds=(0, 1))

    for index, item in enumerate(items):
        ids = ids_of(lm, item.prompt)
        edit = [(site, by_hand.adding(vector, range(1, len(ids))))]

        def mean(answers, ids=ids, edit=edit):
            return np.mean([by_hand.answer(lm.model, ids, ids_of(lm, answer), edit) for answer in answers] or [0])

        before, after = by_hand.log_probs(lm.model, ids), by_hand.log_probs(lm.model, ids, edit)
        divergence = (before.exp() * (before - after)).sum(-1)
        expected = [mean(item.target or metric.target) - mean(metric.contrast) for metric in metrics]
        expected += [divergence[1:].mean(), divergence[-1], -after[range(len(ids) - 1), ids[1:]].mean()]
        assert_allclose([result[1, index] for result in found], np.repeat(expected, 2).reshape(-1, 2), **CLOSE)
    assert_allclose(found[3][0], 0, atol=1e-6)


def test_a_contrast_of_single_tokens_keeps_the_logit_cap(build):
    lm = build("gemma2")
    expected = by_hand.sweep(lm.model, lm.tokenizer, PROMPTS, "model.layers.1", vectors(1), "last", [" dog", " car"])

    arm, score = (
        Arm("edit", (Add("model.layers.1", "last", vectors(1)[0]),)),
        Score(Contrast(target=" dog", contrast=" car")),
    )
    [found] = lm.measure(ITEMS, [arm], [score])

    assert_allclose(found[..., 0], expected[..., 0] - expected[..., 1], **CLOSE)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_patches_at_two_sites_with_a_readout_downstream(build, architecture):
    lm = build(architecture)
    early, middle, late, _ = by_hand.blocks(lm.model)
    donors, pushes, axes = vectors(3, 2), vectors(3, seed=1), np.eye(32, dtype=np.float32)[:2]
    patch, push = Clamp(early, (1, -1), None, donors), Add(middle, "last", pushes)
    half = Clamp(middle, "all", axes, np.array([3.0, -1.0]), strength=0.5)
    arms = [Arm("both", (push, patch)), UNSTEERED, Arm("half", (half,)), Arm("push", (push,))]

    readouts = [LogProbs((" hippo",)), Activations(late, (1, -1)), Activations(f"{middle}:update"), Activations(early)]
    scores, downstream, update, upstream = lm.measure(ITEMS, arms, readouts)

    for index, item in enumerate(ITEMS):
        ids = ids_of(lm, item.prompt)
        last = len(ids) - 1

        def replacing(hidden, index=index, last=last):
            hidden[[1, last]] = torch.tensor(donors[index]).to(hidden)
            return hidden

        def halving(hidden, last=last):
            hidden[1 : last + 1, :2] = (hidden[1 : last + 1, :2] + hidden.new_tensor([3.0, -1.0])) / 2
            return hidden

        pushing = middle, by_hand.adding(pushes[index], last)
        for arm, changes in enumerate([[(early, replacing), pushing], [], [(middle, halving)], [pushing]]):
            first, second, third = (by_hand.output_of(lm.model, ids, site, changes) for site in (early, middle, late))
            assert_allclose(
                scores[arm, index, 0], by_hand.answer(lm.model, ids, ids_of(lm, " hippo"), changes), **CLOSE
            )
            assert_allclose(downstream[arm, index, 0], third[[1, last]], **CLOSE)
            assert_allclose(update[arm, index, 0, 0], second[last] - first[last], **CLOSE)
            assert_allclose(upstream[arm, index, 0, 0], first[last], **CLOSE)


def dictionary(encoder, directions, activation="relu", k=None):
    encoder, directions = torch.as_tensor(encoder), torch.as_tensor(directions)
    return Dictionary(
        encoder, torch.zeros(len(encoder)), directions, torch.zeros(32), Conventions("test", activation, k)
    )


@pytest.mark.parametrize(("latent", "value", "expected"), [(0, 0.0, (1, 4)), (0, 5.0, (6, 4)), (1, 0.0, (3, 4))])
def test_a_clamp_moves_its_latent_and_keeps_the_error_term(lm, latent, value, expected):
    # At (3, 4), latent 0 reads 2 along the first axis and latent 1 is silent.
    sae, site = dictionary(torch.eye(2, 32) * torch.tensor([[2 / 3], [-1]]), torch.eye(2, 32)), "transformer.h.1"
    setting = Clamp(site, "last", None, np.pad([3.0, 4.0], (0, 30)))
    arm = Arm("clamp", (setting, Clamp(site, "last", Latents(sae, (latent,)), np.array([value]))))

    [found] = lm.measure(ITEMS, [arm], [Activations(site)])

    assert_allclose(found[0, :, 0, 0], [np.pad(expected, (0, 30))] * 3, **CLOSE)


def test_a_batch_top_k_clamp_selects_within_one_item(lm):
    sae, site = dictionary(vectors(8), vectors(8, seed=1) / 20, "batchtopk", k=2), "transformer.h.1"
    arm = Arm("ablate", (Clamp(site, "all", Latents(sae, (0, 3, 5)), np.zeros(3)),))

    [found] = lm.measure(ITEMS, [arm], [LogProbs((" hippo",))])

    for index, item in enumerate(ITEMS):
        ids = ids_of(lm, item.prompt)

        def ablating(hidden, own=slice(1, len(ids))):  # noqa: B008
            pre = (hidden[own].cpu() @ sae.encoder.T).relu()
            active = pre * (pre >= pre.flatten().topk(2 * len(pre)).values[-1])
            hidden[own] -= (active[:, [0, 3, 5]] @ sae.directions[[0, 3, 5]]).to(hidden)
            return hidden

        expected = by_hand.answer(lm.model, ids, ids_of(lm, " hippo"), [(site, ablating)])
        assert_allclose(found[0, index, 0], expected, **CLOSE)


def test_an_edit_at_an_update_site_reads_the_update(lm):
    arm = Arm("silence", (Clamp("transformer.h.3:update", "last", None, np.zeros(32)),))

    [after, before] = lm.measure(ITEMS, [arm], [Activations("transformer.h.3"), Activations("transformer.h.2")])

    assert_allclose(after, before, **CLOSE)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_trace_and_read_equal_hooks(build, architecture):
    lm = build(architecture)
    sites = by_hand.blocks(lm.model)[2::-2]
    rows = torch.arange(5, 25).view(2, 10)

    traces = list(lm.trace([*ITEMS, Item("short", " a")], sites, "all", seeds=(4,)))
    read = lm.read(rows, sites)

    assert [(trace.item, trace.seed) for trace in traces] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert traces[1].labels == [" cat", " is"]
    assert traces[3].activations[0].shape == (0, 32)
    for index, site in enumerate(sites):
        for trace, prompt in zip(traces, PROMPTS, strict=False):
            assert_allclose(
                trace.activations[index].cpu(), by_hand.output_of(lm.model, ids_of(lm, prompt), site)[1:], **CLOSE
            )
        assert_allclose(read[index][1].cpu(), by_hand.output_of(lm.model, rows[1].tolist(), site), **CLOSE)


def test_the_gradient_equals_finite_differences(device):
    lm, site = LanguageModel(tiny.model("llama").to(device), tiny.tokenizer()), "model.layers.1"
    step = 3e-3 * vectors(1)[0]

    with torch.inference_mode():
        gradient = lm.gradient(ITEMS, site, "all", Contrast(target=" hippo", contrast=" car"))

    scores = by_hand.sweep(lm.model, lm.tokenizer, PROMPTS, site, [step, -step], "all", [" hippo", " car"]).mean(1)
    up, down = scores[:, 0] - scores[:, 1]
    assert gradient @ step == pytest.approx((up - down) / 2, rel=0.01)
    assert all(weight.grad is None for weight in lm.model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_models_stay_near_float32(device, dtype):
    model = tiny.model("llama").to(device)
    job = PROMPTS, "model.layers.1", vectors(2), "last"
    expected = by_hand.sweep(model, tiny.tokenizer(), *job, ANSWERS[:2])

    found = LanguageModel(model.to(dtype), tiny.tokenizer()).sweep(*job, answers=ANSWERS[:2])

    assert found.dtype == torch.float32
    assert_allclose(found, expected, atol=30 * torch.finfo(dtype).eps)
