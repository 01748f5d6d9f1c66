"""The `[sae]` table: a file to load, or a recipe to train."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from defeater.study.section import Count, Positive, Section, Seed, Text, Texts

HUB_PREFIX = "hf:"


def _learning_rate(steps: int) -> float:
    return round(3e-3 * min(1.0, (400 / steps) ** 0.5), 6) or 1e-6


class Recipe(Section):
    """How to train one SAE."""

    architecture: Literal["topk", "batchtopk"] = "topk"
    width: Count = 1024
    k: Count = 16
    seed: Seed = 0
    steps: Count = 400
    batch: Count = 512
    # A short run needs long strides, and a long one settles lower with short ones.
    learning_rate: Positive = Field(default_factory=lambda given: _learning_rate(given.get("steps", 1)))
    tokens: Count = 32_768  # of general text, or positions of an image model
    context: Count = 32
    corpus: Texts = ()  # text files, or hub data sets as "hf:owner/name"; with none, the model's own samples
    data_seed: Seed = 0  # draws those samples, apart from `seed` so that a family shares one pass over the model
    last_weight: Annotated[Count, Field(le=1000)] = 1  # how many times a task prompt's last position counts
    buffer: Count = 131_072  # positions held in memory at once, for each site

    @model_validator(mode="after")
    def _is_trainable(self) -> Self:
        if self.k > self.width:
            raise ValueError(f"k = {self.k} latents cannot be active in a dictionary of width {self.width}")
        if self.context < 2:
            raise ValueError("`context` must be at least 2, because the first position is left out")
        if min(self.tokens, self.buffer) < self.context:
            raise ValueError(f"`tokens` and `buffer` must each hold a row of context = {self.context} tokens")
        if self.steps < self.fills:
            raise ValueError(f"{self.steps} steps cannot visit {self.tokens} tokens; raise `steps` or lower `tokens`")
        return self

    @property
    def fills(self) -> int:
        """How many times the buffer is filled."""
        return -(-self.tokens // self.buffer)

    @property
    def data(self) -> tuple[object, ...]:
        """What the members of a family must have in common to share their activations."""
        return self.tokens, self.context, self.corpus, self.data_seed, self.last_weight, self.buffer

    @property
    def corpus_files(self) -> list[str]:
        return [source for source in self.corpus if not source.startswith(HUB_PREFIX)]


class SaeSpec(Section):
    source: Text | None = None
    revision: Text | None = None
    subfolder: Text | None = None
    k: Count | None = None  # for formats that store none
    train: Recipe | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.source is None) == (self.train is None):
            raise ValueError("give either `source` or a `[sae.train]` recipe")
        return self
