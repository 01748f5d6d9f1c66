"""A language model, and the ways of scoring what it says."""

from typing import Annotated, Literal

from pydantic import Field

from defeater.study.section import Count, Positive, Section, Sourced, Text, Texts

Dtype = Literal["float32", "bfloat16", "float16"]


class LanguageSpec(Sourced):
    kind: Literal["language"] = "language"
    dtype: Dtype = "float32"
    attention: Literal["sdpa", "eager"] = "sdpa"
    tf32: bool = False
    chat: bool = False  # wrap each prompt as a user turn of the tokenizer's chat template
    system: Text | None = None
    start_token: bool | None = None  # None: as the SAE was trained, or else as the tokenizer does


class Contrast(Section):
    """Mean log-probability of the targets minus that of the contrasts. An item's own answers replace these."""

    kind: Literal["contrast"] = "contrast"
    target: Texts = ()
    contrast: Texts = ()


class Sampling(Section):
    """Every setting is stated, so that a repository's own generation defaults never decide a result."""

    tokens: Annotated[Count, Field(le=4096)] = 24
    temperature: Annotated[float, Field(ge=0)] = 1.0  # 0 is greedy
    top_k: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] = 1.0


class WordList(Section):
    """1 if the sampled text holds a target word, less 1 if it holds a contrast word."""

    kind: Literal["words"] = "words"
    target: Annotated[Texts, Field(min_length=1)]
    contrast: Texts = ()
    sampling: Sampling = Sampling()


class TextClassifier(Sourced):
    """A classifier's probability of `label` for the sampled text."""

    kind: Literal["classifier"] = "classifier"
    label: Text
    sampling: Sampling = Sampling()


class Function(Section):
    """The user's own `function(prompts, continuations) -> scores`. It runs only when the caller hands it over."""

    kind: Literal["function"] = "function"
    name: Text  # "scorer.py:politeness", whose file the lock hashes, or a bare name for one defined in a notebook
    sampling: Sampling = Sampling()


TextMetric = Contrast | WordList | TextClassifier | Function
