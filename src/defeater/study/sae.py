"""The `[sae]` table: a file to load, or a recipe to train."""

from typing import Literal, Self

from pydantic import model_validator

from defeater.study.section import Count, Positive, Section, Seed, Text, Texts


class Recipe(Section):
    """How to train one SAE."""

    architecture: Literal["topk", "batchtopk"] = "topk"
    width: Count = 1024
    k: Count = 16
    seed: Seed = 0
    steps: Count = 400
    batch: Count = 512
    learning_rate: Positive = 3e-3
    tokens: Count = 32_768  # of general text, or positions of an image model
    context: Count = 32
    corpus: Texts = ()  # text files or hub data sets; with none, the model's own samples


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
