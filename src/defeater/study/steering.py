"""A steering study: one causal claim about one feature."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from defeater.study.base import Splits, Study
from defeater.study.item import Item
from defeater.study.language import Contrast
from defeater.study.model import Metric
from defeater.study.positions import Positions
from defeater.study.rule import Rule
from defeater.study.section import Count, Index, OneOrMore, Positive, Section, Seed, Text
from defeater.study.selection import Selection


class Feature(Section):
    label: Text
    site: Text | None = None  # None: the SAE's own
    latents: Annotated[tuple[Index, ...], OneOrMore] = ()
    weights: tuple[float, ...] = ()  # of the latents' unit directions; equal unless given
    select: Selection | None = None
    vector: Text | None = None  # a .npy or .safetensors file

    @model_validator(mode="after")
    def _is_named_once(self) -> Self:
        if bool(self.latents) + (self.select is not None) + (self.vector is not None) != 1:
            raise ValueError("give exactly one of `latents`, `select` and `vector`")
        if len(set(self.latents)) < len(self.latents):
            raise ValueError("list each latent once")
        if self.weights and (len(self.weights) != len(self.latents) or not all(self.weights)):
            raise ValueError("give one weight, other than zero, for each of `latents`")
        return self


class Steer(Section):
    """Keys left as None depend on the model, the metric or the edit, and freezing writes them out."""

    edit: Literal["add", "clamp", "ablate"] = "add"
    positions: Positions | None = None
    reply: bool | None = None  # go on editing the sampled tokens
    doses: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=64), OneOrMore] | None = None
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)] | None = None
    collateral: Literal["kl", "loss", "subject", "pixels"] | None = None


class Controls(Section):
    count: Annotated[Count, Field(le=10_000)] | None = None  # None: 99, or 20 under the classic rule
    seed: Seed = 12345
    planted_seed: Seed = 777
    # A prompt that scores high and one that scores low, or a vector file. None: the score's gradient.
    positive: tuple[Text, Text] | Text | None = None
    curtail: bool = True  # skip the controls that can no longer change the outcome


class SteeringStudy(Study):
    kind: Literal["steering"]
    feature: Feature
    items: Splits
    metric: Metric = Contrast()
    steer: Steer = Steer()
    controls: Controls = Controls()
    rule: Rule

    def metrics(self) -> dict[str, Metric]:
        return {"metric": self.metric}

    def files(self) -> dict[str, str]:
        vectors = {"feature.vector": self.feature.vector, "controls.positive": self.controls.positive}
        return self.items.files() | {field: path for field, path in vectors.items() if isinstance(path, str)}

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        return self.items.read(folder)
