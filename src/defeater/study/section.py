"""What every table of a study file has in common."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """Immutable, finite, and closed: a mistyped key is an error, never a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


OneOrMore = BeforeValidator(_listed)
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], OneOrMore]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Count = Annotated[int, Field(ge=1, lt=2**53, strict=True)]
Index = Annotated[int, Field(ge=0, lt=2**53, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]


class Sourced(Section):
    """Weights named by a hub id or a local path. Freezing pins the commit and hashes the files."""

    source: Text
    revision: Text | None = None
