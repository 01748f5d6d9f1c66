"""Tokens, positions, and what is refused or warned about before a study is frozen."""

import numpy as np
import pytest
import tiny

from defeater import LanguageModel
from defeater.backends.interface import UNSTEERED, Activations, Add, Arm, Clamp, Damage, LogProbs, Score
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast, Sampling, WordList
from defeater.study.positions import Region, Span

METRIC = Contrast(target=" dog", contrast=" car")
SITE = "transformer.h.1"


def engine(adds_start=False, template=tiny.CHAT, **settings):
    tokenizer = tiny.tokenizer(adds_start)
    tokenizer.chat_template = template
    return LanguageModel(tiny.model(layers=2, context=64), tokenizer, **settings)


def text_at(lm, positions, prompt="The dog saw a dog"):
    return "".join(text for _, text in lm.chosen(prompt, positions))


@pytest.mark.parametrize(
    ("adds_start", "settings", "starts"),
    [
        (False, {}, 0),
        (True, {}, 1),
        (False, {"start_token": True}, 1),
        (True, {"start_token": True}, 1),
        (True, {"start_token": False}, 0),
        (True, {"chat": True}, 1),
        (True, {"chat": True, "start_token": True}, 1),
    ],
)
def test_a_start_token_is_never_added_twice(adds_start, settings, starts):
    lm = engine(adds_start, **settings)

    assert text_at(lm, "every").count(tiny.START) == len(lm.start) == starts


@pytest.mark.parametrize(
    ("positions", "text"),
    [
        ("last", ":"),
        ("all", "system: nouser: The dog saw a dogassistant:"),
        ("content", " The dog saw a dog"),
        ("template", "system: no</s>user:</s>assistant:"),
        ((-1, 0), "<s>:"),
        (Span(text="saw a"), " saw a"),
        (Span(text="dog", part="first", offset=-1), " a"),
        ({"text": "dog saw", "part": "last"}, " saw"),
    ],
)
def test_positions_under_a_chat_template(positions, text):
    assert text_at(engine(chat=True, system="no"), positions) == text


def test_all_leaves_out_the_first_position_and_special_tokens():
    assert text_at(engine(), "all", "The dog</s> saw") == " dog saw"


def test_a_span_may_come_from_a_column():
    [trace] = engine().trace([Item("1", "The dog saw a cat", columns={"who": "dog"})], [SITE], Span(column="who"))

    assert trace.labels == [" dog"]


def test_a_template_cannot_write_todays_date():
    assert (
        text_at(engine(template="{{ strftime_now('%Y') }}{{ messages[0].content }}", chat=True), "every", " a")
        == "2024 a"
    )


@pytest.mark.parametrize(
    ("prompt", "positions", "readout", "message"),
    [
        ("", "last", Score(METRIC), "'x' is empty"),
        (" a" * 65, "last", Activations(SITE), "'x' has 65 tokens"),
        (" a" * 63, "last", LogProbs((" a a a",)), "63 tokens and 3 to follow"),
        (" a" * 60, "last", Score(WordList(target="a", sampling=Sampling(tokens=6))), "6 to follow"),
        (" a", "all", Score(METRIC), "'x' has no token at positions 'all'"),
        (" a", "last", Damage("loss", METRIC), "one token long"),
        (" a a", (2,), Score(METRIC), "no position 2"),
        (" a a", Span(text="a", offset=1), Score(METRIC), "no position 2"),
        (" a a", Span(text="dog"), Score(METRIC), "does not contain 'dog'"),
        (" a a", Span(column="who"), Score(METRIC), "no column 'who'"),
        (" a a", Region(), Score(METRIC), "picture"),
        (" a a", "last", Damage("pixels", METRIC), "picture"),
        (" a a", "last", Score(Contrast(contrast=" a")), "no target"),
        (" a a", "last", LogProbs(("",)), "no tokens"),
    ],
)
def test_what_could_not_be_measured_is_refused_by_name(prompt, positions, readout, message):
    with pytest.raises(InputError, match=message):
        engine(adds_start=not prompt).check([Item("x", prompt)], positions, [readout], SITE)


def test_a_prompt_and_answer_that_just_fit_are_scored():
    assert engine().sweep([" a" * 62], SITE, np.zeros(32), answers=[" a a a"]).isfinite().all()


@pytest.mark.parametrize(
    ("prompt", "target", "warning"),
    [
        ("My cat is", " old", None),
        ("My cat is", "old", "no leading space"),
        ("My cat is ", "old", "ends with a space"),
        ("<s>My cat is", " old", "two start tokens"),
    ],
)
def test_likely_slips_are_warned_about(prompt, target, warning):
    warnings = engine(True).check([Item("x", prompt)], "last", [Score(Contrast(target=target))], SITE)

    assert [warning in line and "'x'" in line for line in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Add(SITE, "last", np.zeros(31)), "has width 32"),
        (Add(SITE, "last", np.zeros(1)), "has width 32"),
        (Add(SITE, "last", np.zeros((3, 32))), "for 2 items"),
        (Add(SITE, "all", np.zeros((2, 1, 32))), r"\[1, 2\] chosen positions"),
        (Clamp(SITE, "last", np.zeros((2, 31)), np.zeros(2)), "has width 32"),
    ],
)
def test_an_edit_of_the_wrong_shape_is_refused(edit, message):
    with pytest.raises(InputError, match=message):
        engine().measure([Item("1", " a a"), Item("2", " a a a")], [UNSTEERED, Arm("bad", (edit,))], [Score(METRIC)])


@pytest.mark.parametrize(
    "call",
    [
        lambda lm: lm.sweep([], SITE, np.zeros(32), answers=[" a"]),
        lambda lm: lm.sweep([" a"], SITE, np.zeros(32), answers=[]),
        lambda lm: lm.sweep([None], SITE, np.zeros(32), answers=[" a"]),
        lambda lm: lm.sweep([" a"], SITE, np.zeros((1, 1, 32)), answers=[" a"]),
        lambda lm: lm.sweep([" a"], SITE, np.zeros(32), "first", answers=[" a"]),
        lambda lm: lm.generate([" a"], SITE),
        lambda lm: lm.generate([" a"], temperature=-1),
        lambda lm: lm.generate([" a"], max_new_tokens=3),
        lambda lm: LanguageModel(lm.model, lm.tokenizer, system="no"),
        lambda lm: engine(template=None, chat=True),
        lambda lm: LanguageModel(tiny.model(vocab_size=100), lm.tokenizer).generate([" dog"]),
    ],
)
def test_a_bad_call_gets_a_cause_and_a_fix(call):
    with pytest.raises(InputError) as refusal:
        call(engine())

    assert refusal.value.cause
    assert refusal.value.fix
