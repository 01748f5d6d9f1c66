"""The translation from a source term to a variable that can be measured, in its public and private halves."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StringConstraints

from defeater.errors import InputError, blaming
from defeater.study.base import PRIVATE_FILE
from defeater.study.load import read_toml, validated
from defeater.study.section import Section

Statement = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Dossier(Section):
    """The target side: the `[dossier]` table of study.toml."""

    model_config = ConfigDict(populate_by_name=True)  # Pydantic keeps the attribute `construct` for itself

    name: Statement  # the neutral, operational name that every output uses
    variable: Statement  # what level 1 means, against level 0
    is_not: Statement
    task: Statement  # as the permitted sentence will name it
    boundary: Literal["weights", "prompt", "retrieval", "rules", "tool"]  # the part that produces the behaviour
    grounds: Statement  # for the thresholds: the pilot's spread, what controls reach, the cost of a mistake
    library: Statement | None = Field(default=None, alias="construct")  # one of `CONSTRUCTS`


class Source(Section):
    """The source side: all of private.toml."""

    term: Statement
    passage: Statement
    translation: Statement  # the edition or rendering used
    function: Statement
    occurs: Statement
    presupposes: Statement
    excludes: Statement
    purpose: Statement  # of the analysis that the term comes from


def read_source(folder: Path) -> Source:
    with blaming(path := folder / PRIVATE_FILE):
        if not path.is_file():
            raise InputError("the dossier has no source side", f"Write it, with {', '.join(Source.model_fields)}.")
        return validated(Source, read_toml(path))
