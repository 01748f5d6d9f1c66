"""The `[model]` and `[metric]` tables, whose `kind` picks the rest of their keys."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from defeater.study.diffusion import DiffusionSpec, ImageMetric
from defeater.study.language import LanguageSpec, TextMetric


def _default_kind(kind: str) -> BeforeValidator:
    def fill(table: Any) -> Any:
        return {"kind": kind, **table} if isinstance(table, dict) else table

    return BeforeValidator(fill)


ModelSpec = Annotated[LanguageSpec | DiffusionSpec, Field(discriminator="kind"), _default_kind("language")]
Metric = Annotated[TextMetric | ImageMetric, Field(discriminator="kind"), _default_kind("contrast")]
