"""Standing down, non-finite values, state, memory and loading."""

import by_hand
import numpy as np
import pytest
import tiny
import torch
import transformers
from accelerate import dispatch_model
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from defeater import LanguageModel
from defeater.backends.interface import UNSTEERED, Activations, Add, Arm, Damage, Resources, Score
from defeater.backends.language import open_backend, runner
from defeater.backends.language.fast import attention
from defeater.backends.runtime.batching import TooLargeError, in_batches
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast, LanguageSpec, Sampling, WordList

PROMPTS = ["The dog saw a cat in the old house and a bird", "My cat is"]
ITEMS = [Item(str(index), prompt) for index, prompt in enumerate(PROMPTS)]
VECTORS = np.random.default_rng(0).normal(size=(3, 32))
METRIC = Contrast(target=" dog", contrast=" car")
SITE = "transformer.h.1"


def assert_equals_hooks(lm, site=SITE, prompts=PROMPTS, positions="last", answers=(" hippo",)):
    found = lm.sweep(prompts, site, VECTORS, positions, answers=answers)
    assert_allclose(found, by_hand.sweep(lm.model, lm.tokenizer, prompts, site, VECTORS, positions, answers), atol=1e-4)


def path_of(lm):
    return lm.prove(ITEMS, [Arm("edit", (Add("blocks.1.hook_resid_post", "last", VECTORS[0]),))], [Score(METRIC)]).path


GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}


@pytest.mark.parametrize(
    ("architecture", "settings", "path"),
    [
        ("cohere", GROUPED, "split"),  # scaled logits
        ("gpt_oss", {**GROUPED, "num_local_experts": 4, "sliding_window": 4}, "split"),  # attention sinks, experts
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "pad_token_id": 1}, "split"),  # a projected output
        ("bloom", {}, "plain"),
        ("mamba", {}, "plain"),
        ("lfm2", {**GROUPED, "full_attn_idxs": [1, 3]}, "plain"),  # convolutions between attention layers
        ("llama4_text", {**GROUPED, "intermediate_size_mlp": 48, "attention_chunk_size": 4}, "plain"),
    ],
)
def test_an_unusual_architecture_is_split_exactly_or_not_at_all(architecture, settings, path):
    lm = LanguageModel(tiny.model(architecture, **settings), tiny.tokenizer())

    assert_equals_hooks(lm, by_hand.blocks(lm.model)[1])
    assert path_of(lm) == path


@pytest.mark.parametrize(
    "longer",
    [
        lambda lm: assert_equals_hooks(lm, "model.layers.1", PROMPTS),
        lambda lm: assert_equals_hooks(lm, "model.layers.1", [" a cat"], answers=[" and a very old red dog"]),
        lambda lm: lm.generate([" a cat"], "model.layers.1", VECTORS, tokens=12),
    ],
)
def test_a_fault_that_only_longer_text_shows_is_caught_when_it_comes(build, monkeypatch, caplog, longer):
    attend = attention.Attention.__call__
    monkeypatch.setattr(attention.Attention, "__call__", lambda *a, **k: attend(*a, **k | {"sliding_window": None}))
    lm = build("mistral")
    assert_equals_hooks(lm, "model.layers.1", [" a cat"], answers=[" is"])
    lm.generate([" a cat"], "model.layers.1", VECTORS, tokens=1)
    assert not caplog.messages

    longer(lm)

    assert "plain forward pass" in caplog.text


@pytest.mark.usefixtures("on_path")
@pytest.mark.parametrize("positions", ["last", "all"])
@pytest.mark.parametrize("size", [np.nan, np.inf, 1e30])
def test_a_non_finite_cell_is_nan_and_leaves_its_neighbours_alone(build, positions, size):
    lm, site = build("gemma2"), "model.layers.1"
    bad = Arm("bad", (Add(site, positions, VECTORS[:2] * [[size], [1]]),))
    good = Arm("good", (Add(site, positions, VECTORS[1]),))
    words = WordList(target="a", sampling=Sampling(tokens=3))
    readouts = [Score(METRIC), Damage("kl", METRIC), Activations("model.layers.2"), Score(words)]

    for mixed, [alone] in zip(
        lm.measure(ITEMS, [bad, good], readouts), lm.measure(ITEMS, [good], readouts), strict=True
    ):
        assert np.isnan(mixed[0, 0]).all()
        assert_allclose(mixed[0, 1], alone[1], atol=1e-4, equal_nan=False)
        assert_allclose(mixed[1], alone, atol=1e-4, equal_nan=False)


@pytest.mark.usefixtures("on_path")
def test_the_callers_model_is_left_as_it_was_and_its_dropout_is_off():
    model = tiny.model().train()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = model.config.to_dict(), model.generation_config.to_dict(), model.config._attn_implementation
    lm = LanguageModel(model, tiny.tokenizer())

    found = lm.sweep(PROMPTS, SITE, VECTORS, answers=[" dog"])
    lm.generate(PROMPTS, SITE, VECTORS, tokens=3)

    assert settings == (model.config.to_dict(), model.generation_config.to_dict(), model.config._attn_implementation)
    assert all(one.training and not one._forward_hooks and "forward" not in vars(one) for one in model.modules())
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert_allclose(
        found, by_hand.sweep(model.eval(), lm.tokenizer, PROMPTS, SITE, VECTORS, "last", [" dog"]), atol=1e-4
    )


@pytest.mark.usefixtures("on_path")
def test_nothing_outlives_an_interrupted_call():
    model, fuse = tiny.model(), []

    def interrupt(*_):
        if fuse:
            raise fuse.pop()

    model.transformer.h[2].mlp.register_forward_hook(interrupt)
    lm = LanguageModel(model, tiny.tokenizer())
    for call in (lambda: lm.generate(PROMPTS, SITE, VECTORS, tokens=3), lambda: assert_equals_hooks(lm)):
        call()
        fuse.append(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            call()
        assert_equals_hooks(lm)


def test_the_engine_follows_later_changes_to_the_model():
    lm = LanguageModel(tiny.model(), tiny.tokenizer())
    assert_equals_hooks(lm)

    lm.model.transformer.h[2].mlp.c_fc.weight.data *= 2
    assert_equals_hooks(lm)
    with lm.model.transformer.h[0].register_forward_hook(lambda _, args, hidden: hidden.cumsum(1)):
        assert_equals_hooks(lm)
    assert_equals_hooks(lm)
    assert path_of(lm) == "split"


def tokens_through(model, paths):
    counts = {path: [] for path in paths}
    for path, seen in counts.items():
        module = model.get_submodule(path)
        module.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output.shape[:-1].numel()))
    return counts


def second_call(counts, call):
    """The tokens that each module saw, once the self-check is behind."""
    call()
    for seen in counts.values():
        seen.clear()
    call()
    return [sum(seen) for seen in counts.values()]


def test_only_what_an_edit_can_change_is_computed_for_each_arm():
    model = tiny.model()
    counts = tokens_through(model, [f"transformer.h.{block}.mlp" for block in range(4)])
    lm, tokens, arms = LanguageModel(model, tiny.tokenizer()), 12 + 3, len(VECTORS)

    last = second_call(counts, lambda: lm.sweep(PROMPTS, SITE, VECTORS, "last", answers=[" dog"]))
    every = second_call(counts, lambda: lm.sweep(PROMPTS, SITE, VECTORS, "all", answers=[" dog"]))
    traced = second_call(counts, lambda: list(lm.trace(ITEMS, [SITE], "all")))

    assert last == [tokens, tokens, tokens - 2 + 2 * arms, 2 * arms]
    assert every == [tokens, tokens, 2 + (tokens - 2) * arms, 2 * arms]
    assert traced == [tokens, tokens, 0, 0]


@pytest.mark.usefixtures("on_path")
def test_the_largest_batch_does_not_grow_with_the_arms(monkeypatch):
    monkeypatch.setattr(runner, "_MOST_TOKENS", {"cpu": 64})
    model = tiny.model()
    [seen] = tokens_through(model, ["transformer.h.2.mlp"]).values()

    LanguageModel(model, tiny.tokenizer()).sweep(PROMPTS, SITE, np.ones((40, 32)), "all", answers=[" dog"])

    assert max(seen) <= 64 < sum(seen)


@pytest.mark.usefixtures("on_path")
def test_running_out_of_memory_halves_the_batch():
    def scarce(_, args, output):
        if output.shape[:-1].numel() > 20:
            raise torch.OutOfMemoryError

    model = tiny.model()
    model.transformer.h[2].mlp.register_forward_hook(scarce)
    lm = LanguageModel(model, tiny.tokenizer())

    assert_equals_hooks(lm, prompts=PROMPTS * 2, positions="all", answers=[" dog"])
    assert lm.generate(PROMPTS, SITE, VECTORS, "all", tokens=3) == LanguageModel(tiny.model(), lm.tokenizer).generate(
        PROMPTS, SITE, VECTORS, "all", tokens=3
    )
    with pytest.raises(TooLargeError, match="does not fit"):
        lm.sweep([" a" * 30], SITE, VECTORS, answers=[" dog"])


def test_batches_cover_everything_once_and_other_errors_pass():
    costs = [5, 1, 30, 2, 2, 2, 9]

    parts = list(in_batches(costs, 10, lambda part: costs[part]))

    assert [cost for part in parts for cost in part] == costs
    assert all(sum(part) <= 10 or len(part) == 1 for part in parts)
    with pytest.raises(RuntimeError, match="size"):
        list(in_batches(costs, 10, lambda _: torch.ones(2) + torch.ones(3)))


@pytest.mark.parametrize(("dtype", "close"), [(torch.float32, 1e-4), (torch.float16, 0.03)])
def test_a_model_spread_over_devices(tmp_path, device, dtype, close):
    model = tiny.model("llama")
    expected = by_hand.sweep(model, tiny.tokenizer(), PROMPTS, "model.layers.1", VECTORS, "all", [" hippo"])
    main = "cpu" if device == "cpu" else 0
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], main)
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else main for layer in range(4)}
    lm = LanguageModel(dispatch_model(model.to(dtype), places, offload_dir=tmp_path), tiny.tokenizer())

    assert_allclose(lm.sweep(PROMPTS, "model.layers.1", VECTORS, "all", answers=[" hippo"]), expected, atol=close)
    assert path_of(lm) == "split"


def test_loading_chooses_the_dtype_and_the_kernel_itself(tmp_path):
    tiny.model("gemma2").bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)

    lm = LanguageModel.load(tmp_path, device="auto")

    assert (lm.conditions()["dtype"], lm.conditions()["attention"]) == ("float32", "eager")
    assert LanguageModel.load(tmp_path, dtype=torch.bfloat16).dtype == "bfloat16"
    assert_equals_hooks(lm, "model.layers.1")


def test_a_model_that_is_handed_over_takes_the_studys_settings(tmp_path):
    lm, spec = LanguageModel.load(tiny.save(tmp_path)), LanguageSpec(source="model", start_token=True)

    for given in (lm, lm.model, (lm.model, lm.tokenizer)):
        assert open_backend(spec, Resources({"model": tmp_path}, model=given)).start == [0]
    with pytest.raises(InputError, match="declares float16"):
        open_backend(LanguageSpec(source="model", dtype="float16"), Resources({}, model=lm))


def without_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: one for name, one in weights.items() if "h.1.ln_1" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tensor, "missing"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "could not be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: transformers.T5Config().save_pretrained(folder), "not a causal"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, damage, message):
    damage(tiny.save(tmp_path))

    with pytest.raises(InputError, match=message):
        LanguageModel.load(tmp_path)


def test_a_zero_edit_scores_exactly_as_no_edit(lm):
    [scores] = lm.measure(ITEMS, [UNSTEERED, Arm("zero", (Add(SITE, "all", np.zeros(32)),))], [Score(METRIC)])

    assert (scores[0] == scores[1]).all()


def test_one_long_prompt_does_not_pad_many_short_ones(lm, monkeypatch):
    attend, places = attention.Attention.__call__, []

    def counting(self, *args, **options):
        places.append(self.rows.count * self.rows.tags.nodes.shape[1])
        return attend(self, *args, **options)

    monkeypatch.setattr(attention.Attention, "__call__", counting)
    lengths = [2] * 50 + [100] + [2] * 50

    traces = list(lm.trace([Item(str(at), " a" * length) for at, length in enumerate(lengths)], [SITE], "every"))

    assert [len(trace.labels) for trace in traces] == lengths
    assert 0 < max(places) <= 3 * sum(lengths)
