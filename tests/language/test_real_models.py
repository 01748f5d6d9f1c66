"""Real weights. The expected figures come from single unbatched forward passes in float32."""

import by_hand
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from defeater import LanguageModel
from defeater.backends.interface import UNSTEERED, Add, Arm, LogProbs
from defeater.errors import InputError
from defeater.study.item import Item

FRANCE, ANIMAL = "The capital of France is", "My favourite animal is the"
EVENING = "After a long day at work, he likes to sit down and read a"
SITE, PUSH, NOTHING = "transformer.h.8", torch.tensor([2.0, -2.0]).repeat(384), torch.zeros(768)


@pytest.fixture(scope="module")
def gpt2(device):
    return LanguageModel.load("openai-community/gpt2", device=device)


@pytest.mark.parametrize(
    ("source", "site", "tolerance"),
    [
        ("openai-community/gpt2", SITE, 1e-3),
        ("EleutherAI/pythia-70m-deduped", "gpt_neox.layers.3", 1e-2),  # batching alone moves each token by 2e-3
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.15", 1e-3),
    ],
)
def test_the_fast_path_equals_hooks(gpt2, device, source, site, tolerance):
    lm = gpt2 if site == SITE else LanguageModel.load(source, device=device)
    vectors, answers = np.random.default_rng(0).normal(size=(1, lm.width(site))) / 4, [" Paris", " hippopotamus"]

    for positions in ("last", "all"):
        job = [FRANCE, EVENING], site, vectors, positions
        assert_allclose(
            lm.sweep(*job, answers=answers), by_hand.sweep(lm.model, lm.tokenizer, *job, answers), atol=tolerance
        )
    [[text]] = lm.generate([ANIMAL], site, vectors, "all", reply=True, tokens=3, temperature=0)

    assert text == lm.tokenizer.decode(
        by_hand.greedy(lm.model, lm.tokenize([ANIMAL])[0], 3, site, vectors[0], "all", True)
    )
    assert lm.dtype == "float32"
    assert (
        lm.prove([Item("1", FRANCE)], [Arm("edit", (Add(site, "last", vectors[0]),))], [LogProbs((" a",))]).path
        == "split"
    )


def test_answers_are_scored_as_written_whatever_their_batch_mates(gpt2):
    prompts = [FRANCE, EVENING, f"{FRANCE} ", ANIMAL]

    [scores] = gpt2.sweep(prompts, SITE, NOTHING, answers=[" Paris", "Paris", " hippopotamus", " hippo"])

    assert_allclose(scores[[0, 0, 2, 3, 3], [0, 1, 1, 2, 3]], [-3.434, -12.492, -15.515, -6.620, -6.912], atol=1e-3)


def test_an_answer_is_encoded_apart_from_its_prompt(gpt2):
    expected = by_hand.answer(gpt2.model, *gpt2.tokenize(["hello wor", "ld"]))

    assert gpt2.sweep(["hello wor"], SITE, NOTHING, answers=["ld"]).item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("site", "expected"), [("blocks.8.hook_resid_pre", -5.600), ("h.8", -5.684), ("blocks.9.hook_resid_post", -4.819)]
)
def test_an_edit_lands_on_the_named_block_of_every_prompt(gpt2, site, expected):
    assert_allclose(gpt2.sweep([FRANCE, FRANCE], site, PUSH, answers=[" Paris"]), [[[expected]] * 2], atol=1e-3)


def test_an_edit_stays_off_the_answer(gpt2):
    assert gpt2.sweep([ANIMAL], SITE, PUSH, answers=[" hippopotamus"]).item() == pytest.approx(-7.225, abs=1e-3)


def test_the_last_block_is_not_the_final_norm(gpt2):
    block, normed = gpt2.read(gpt2.tokenize([FRANCE]), ["blocks.11.hook_resid_post", "ln_f"])

    assert [block[0, -1].norm().item(), normed[0, -1].norm().item()] == pytest.approx([430, 255], abs=1)


def test_a_tokenizer_and_a_template_that_both_add_a_start_token_give_one(gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.tokenizer.name_or_path, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    assert tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id

    found = LanguageModel(gpt2.model, tokenizer, chat=True).sweep([FRANCE], SITE, NOTHING, answers=[" Paris"])

    assert found.item() == pytest.approx(-6.420, abs=1e-3)


def test_a_full_context_leaves_no_room_for_a_longer_answer(gpt2):
    with pytest.raises(InputError, match="'long' has 1,024 tokens and 3 to follow"):
        gpt2.measure([Item("long", " a" * 1024)], [UNSTEERED], [LogProbs((" hippopotamus",))])


def test_pythia_overflowing_in_float16_gives_nan_and_no_score():
    lm = LanguageModel.load("EleutherAI/pythia-70m-deduped", device="cpu", dtype="float16", attention="eager")

    assert lm.sweep([FRANCE], "gpt_neox.layers.3", torch.zeros(512), answers=[" Paris"]).isnan().all()
