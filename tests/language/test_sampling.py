"""Sampled text, and its scorers."""

import by_hand
import numpy as np
import pytest
import tiny
import torch
import transformers
from scipy.stats import chisquare

from defeater import LanguageModel
from defeater.backends.interface import UNSTEERED, Add, Arm, Exhibit, Resources, Score
from defeater.backends.language import runner
from defeater.backends.language.sampler import Sampler
from defeater.backends.language.scorers import open_scorer
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Function, Sampling, TextClassifier, WordList

PROMPTS = ["The dog saw a cat in the old house", "My cat is", "She opened the"]
ITEMS = [Item(str(index), prompt) for index, prompt in enumerate(PROMPTS)]
VECTORS = np.random.default_rng(0).normal(size=(2, 32))
WORDS = WordList(target=tiny.WORDS[:40], contrast=tiny.WORDS[40:50], sampling=Sampling(tokens=6))
ARMS = [UNSTEERED, *(Arm(str(at), (Add("transformer.h.1", "all", row, reply=True),)) for at, row in enumerate(VECTORS))]
CPU = torch.device("cpu")


def greedy_by_hand(lm, site, positions, reply):
    def text(prompt, vector):
        ids = by_hand.greedy(lm.model, lm.tokenizer(prompt)["input_ids"], 6, site, vector, positions, reply)
        return lm.tokenizer.decode(ids, skip_special_tokens=True)

    return [[text(prompt, vector) for prompt in PROMPTS] for vector in VECTORS]


@pytest.mark.usefixtures("on_path")
@pytest.mark.parametrize(("positions", "reply"), [("last", False), ("all", True)])
@pytest.mark.parametrize(("architecture", "block"), [("gpt2", 1), ("gemma2", 1), ("qwen3", 3), ("mistral", 0)])
def test_greedy_text_equals_a_loop_with_no_cache(build, architecture, block, positions, reply):
    lm = build(architecture)
    site = by_hand.blocks(lm.model)[block]

    found = lm.generate(PROMPTS, site, VECTORS, positions, reply=reply, tokens=6, temperature=0)

    assert found == greedy_by_hand(lm, site, positions, reply)


@pytest.mark.parametrize("architecture", ["mamba", "openai-gpt"])
def test_models_with_another_kind_of_cache_or_none_are_steered_alike(architecture):
    lm = LanguageModel(tiny.model(architecture), tiny.tokenizer())
    site = f"{by_hand.blocks(lm.model)[1]}.{'mixer' if architecture == 'mamba' else 'mlp'}"

    found = lm.generate(PROMPTS, site, VECTORS, "all", reply=True, tokens=6, temperature=0)

    assert found == greedy_by_hand(lm, site, "all", True)


def test_text_depends_on_its_item_and_seed_alone(build, monkeypatch, on_path):
    [together] = build().measure(ITEMS, ARMS, [Exhibit(WORDS)], seeds=(3, 4))

    monkeypatch.setattr(runner, "_MOST_SAMPLES", {"cpu": 1, "cuda": 1})
    [apart] = build().measure(ITEMS[::-1], ARMS[::-1], [Exhibit(WORDS)], seeds=(4, 3))

    assert (together == apart[::-1, ::-1, ::-1]).all()
    assert (together[..., 0] != together[..., 1]).all()


def test_a_zero_edit_changes_no_text_and_the_exhibit_is_what_was_scored(lm):
    zero = Arm("zero", (Add("transformer.h.1", "all", np.zeros(32), reply=True),))

    scores, texts = lm.measure(ITEMS, [zero, *ARMS], [Score(WORDS), Exhibit(WORDS)], seeds=range(6))

    assert (texts[0] == texts[1]).all()
    assert scores.ravel().tolist() == open_scorer(WORDS, Resources({}), CPU)([], texts.ravel().tolist())
    assert scores.std() > 0


@pytest.mark.usefixtures("on_path")
def test_the_repositorys_own_sampling_settings_are_ignored():
    model = tiny.model()
    expected = LanguageModel(model, tiny.tokenizer()).generate(PROMPTS, tokens=6)
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=50.0, suppress_tokens=list(range(2, 400))
    )

    assert LanguageModel(model, tiny.tokenizer()).generate(PROMPTS, tokens=6) == expected


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 9, 2, 3, 8, 4, 5, 6, 0, 2, 10]),
        ({"temperature": 0.5}, [1, 81, 4, 9, 64, 16, 25, 36, 0, 4, 100]),
        ({"top_k": 2}, [0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 10]),
        ({"top_p": 0.5}, [0, 9, 0, 0, 8, 0, 0, 0, 0, 0, 10]),
    ],
)
def test_tokens_follow_the_declared_distribution(settings, weights):
    draws, weights = 5000, np.array(weights)
    sampler = Sampler(Sampling(tokens=2, **settings), [[np.random.default_rng(0)] * draws], endings=(), banned=[8])

    tokens = sampler(torch.tensor([1.0, 9, 2, 3, 8, 4, 5, 6, 7, 2, 10]).log().view(1, 1, 1, -1), 0)

    counts = np.bincount(tokens.ravel(), minlength=11)
    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], draws * weights[weights > 0] / weights.sum()).pvalue > 0.001


def test_text_ends_at_the_end_token(lm):
    towards_the_end = 100 * lm.model.lm_head.weight[lm.tokenizer.eos_token_id]

    assert lm.generate(PROMPTS, "transformer.ln_f", towards_the_end) == [["", "", ""]]


@pytest.mark.usefixtures("on_path")
@pytest.mark.parametrize("start_token", [False, True])
def test_a_corpus_row_depends_on_its_seed_and_number_alone(build, start_token):
    lm = build(start_token=start_token)

    rows = lm.sample_corpus(40, 12, seed=1)

    assert rows.shape == (40, 12)
    assert torch.equal(lm.sample_corpus(3, 12, seed=1, start=20), rows[20:23])
    assert not torch.equal(lm.sample_corpus(3, 12, seed=2), rows[:3])
    assert ((rows[:, 0] == 0) == start_token).all()
    assert (rows[:, 1:] > 1).all()


def test_a_word_list_matches_whole_words_in_any_case():
    score = open_scorer(WordList(target=(" cat", "C++", "猫"), contrast="car"), Resources({}), CPU)

    assert score([], ["A CAT.", "catalogue", "a car", "cat, car", "in c++!", "一只猫在", ""]) == [1, 0, -1, 0, 1, 1, 0]


def test_a_word_needs_no_spaces_in_a_script_that_has_none():
    score = open_scorer(WordList(target=("cat", "แมว")), Resources({}), CPU)

    assert score([], ["ฉันเห็นแมวตัวหนึ่ง", "一只cat在", "écat"]) == [1, 1, 0]


def scored_by(function):
    lm = LanguageModel(tiny.model(), tiny.tokenizer(), resources=Resources({}, scorer=function))
    metric = Function(name="mine", sampling=Sampling(tokens=3))
    return lm.measure(ITEMS, ARMS, [Score(metric), Exhibit(metric)], seeds=(0, 1))


def test_a_function_gets_each_prompt_with_its_continuation():
    scores, texts = scored_by(
        lambda prompts, texts: [100 * len(p) + len(t) for p, t in zip(prompts, texts, strict=True)]
    )

    assert (scores == 100 * np.array([[len(prompt)] for prompt in PROMPTS]) + np.vectorize(len)(texts)).all()
    assert np.isnan(scored_by(lambda _, texts: [np.inf] * len(texts))[0]).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [(None, "not handed over"), (lambda *_: [1.0], "1 scores for 18"), (lambda _, texts: 1 / 0, "ZeroDivision")],
)
def test_a_missing_or_faulty_function_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        scored_by(function)


def test_a_classifier_gives_its_labels_probability(tmp_path, device):
    config = tiny.model(context=16).config
    config.update({"id2label": {0: "sad", 1: "glad"}, "pad_token_id": 1})
    model, tokenizer = transformers.GPT2ForSequenceClassification(config).eval(), tiny.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    resources, window = Resources({"judge": tmp_path}), " the dog" * 7

    score = open_scorer(TextClassifier(source="judge", label="glad"), resources, torch.device(device))
    with torch.no_grad():
        found = score([], [*PROMPTS, PROMPTS[0], window + PROMPTS[1].replace("My", " a"), ""])
        *expected, head, tail = (
            model(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, 1].item()
            for text in (*PROMPTS, PROMPTS[0], window, " a cat is")
        )

    assert found[:-1] == pytest.approx([*expected, (head + tail) / 2], abs=1e-5)
    assert 0 < found[-1] < 1
    with pytest.raises(InputError, match="Did you mean 'glad'"):
        open_scorer(TextClassifier(source="judge", label="Glad"), resources, CPU)
