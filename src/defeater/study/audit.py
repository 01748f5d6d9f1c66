"""An audit: many steering claims under one lock, with one item set, one dose and one bank of controls."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from defeater.errors import InputError
from defeater.study.base import Splits, Study
from defeater.study.item import Item
from defeater.study.labels import Label
from defeater.study.language import Function, TextClassifier
from defeater.study.model import Metric
from defeater.study.rule import Rule
from defeater.study.sae import SaeSpec
from defeater.study.section import Count, Index, OneOrMore, Positive, Section, Seed, Text, Texts
from defeater.study.steering import Controls, Steer

MAX_LABELS = 2000


class Suggestion(Section):
    """Label latents by the words of their top examples, on discovery items or else on the model's own samples."""

    count: Annotated[Count, Field(le=MAX_LABELS)]
    tokens: Annotated[Count, Field(le=2**18)] = 16_384  # to sample
    seed: Seed = 1  # of those samples
    agreement: Annotated[Positive, Field(le=1)] = 0.6  # the least share of the top ten that the label's words cover


class Labels(Section):
    source: Texts = ()  # tables, or Neuronpedia exports
    table: tuple[Label, ...] = ()  # the claims themselves; freezing writes out those of `source` here
    suggest: Suggestion | None = None
    latents: Annotated[tuple[Index, ...], OneOrMore] = ()  # of `source`, keep only these
    site: Text | None = None  # None: the SAE's own

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.source or self.table) == (self.suggest is not None) or (self.latents and not self.source):
            raise ValueError("give one of `source` (to which `latents` applies), `table` and `suggest`")
        return self


class AuditRule(Rule):
    name: Literal["strict"] = "strict"
    false_discovery_rate: Annotated[Positive, Field(lt=1)] = 0.05


def _aimed_at_the_label(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    patterns = {"contrast": " {word}", "words": "{word}", "clip": "{label}", "image-classifier": "{label}"}
    kind = str(table.get("kind", "contrast"))
    return (
        {"label": "{label}"} if kind == "classifier" else {"target": patterns[kind]} if kind in patterns else {}
    ) | table


class AuditStudy(Study):
    kind: Literal["audit"]
    sae: SaeSpec
    labels: Labels
    items: Splits
    metric: Annotated[Metric, BeforeValidator(_aimed_at_the_label)] = Field(default={}, validate_default=True)
    steer: Steer = Steer()
    controls: Controls = Controls()
    rule: AuditRule

    def metrics(self) -> dict[str, Metric]:
        return {"metric": self.metric}

    def files(self) -> dict[str, str]:
        return self.items.files() | {f"labels.source[{n}]": path for n, path in enumerate(self.labels.source)}

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        return self.items.read(folder)

    def metric_of(self, label: Label) -> Metric:
        """The study's metric, aimed at one label."""
        metric = self.metric
        assert not isinstance(metric, Function)
        target = label.target or label.filled((metric.label,) if isinstance(metric, TextClassifier) else metric.target)
        if not target:
            raise InputError(f"the label {label.label[:60]!r} has no word to score", "Give it a `target`, or drop it.")
        if isinstance(metric, TextClassifier):
            if len(target) > 1 or label.contrast:
                raise InputError("a classifier scores one class", "Give one target and no contrast.")
            return metric.model_copy(update={"label": target[0]})
        # The shared contrasts cannot know every label, so those that a label claims for itself give way.
        contrast = label.contrast or tuple(text for text in label.filled(metric.contrast) if text not in target)
        if set(target) & set(contrast) or (metric.contrast and not contrast):
            raise InputError("an answer is both a target and a contrast", "Give this row a contrast of its own.")
        return metric.model_copy(update={"target": target, "contrast": contrast})

    def controls_of(self, label: Label) -> Controls:
        """With the prompt pair of the positive control filled in. A CLIP score's own two texts are such a pair."""
        metric, pair = self.metric_of(label), self.controls.positive
        if pair is None and metric.kind == "clip":
            return self.controls.model_copy(update={"positive": (metric.target[0], metric.contrast[0])})
        return self.controls.model_copy(update={"positive": pair and tuple(label.filled((p,))[0] for p in pair)})
