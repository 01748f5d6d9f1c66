"""From `study.toml` to a validated study, or to an error that names the key."""

import tomllib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from defeater.errors import InputError, blaming, nearest
from defeater.study.base import STUDY_FILE, Study
from defeater.study.section import Section
from defeater.study.tables import read_text

# Each has a schema `study.<kind>.<Kind>Study` and a package `protocols.<kind>`.
KINDS = ("steering", "chord", "audit", "structure")

Model = TypeVar("Model", bound=BaseModel)


def load_study(folder: Path) -> Study:
    with blaming(path := study_file(folder)):
        return parse_study(read_toml(path))


def study_file(folder: Path) -> Path:
    if not (path := folder / STUDY_FILE).is_file():
        fix = "Name a study's folder, or make one: defeater init DIR"
        raise InputError(f"there is no {STUDY_FILE} here", fix, folder)
    return path


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        fix = "Correct that line. Text takes straight quotes, decimals a point, and paths forward slashes."
        raise InputError(f"it is not valid TOML: {error}", fix, path) from None


def parse_study(document: dict[str, Any]) -> Study:
    kind = document.get("kind")
    if kind not in KINDS:
        cause = "it is missing" if kind is None else f"{kind!r} is not a kind of study"
        raise InputError(cause, f"{nearest(str(kind), KINDS)}Set it to one of: {', '.join(KINDS)}.", field="kind")
    schema: type[Study] = getattr(import_module(f"defeater.study.{kind}"), f"{kind.title()}Study")
    return validated(schema, document)


def validated(schema: type[Model], document: Any) -> Model:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        # A mistyped key also shows as a missing one. Among a union's complaints, the deepest is of the member meant.
        worst = max(error.errors(), key=lambda e: (e["type"] == "extra_forbidden", len(_keys(e, document))))
        raise _explained(worst, error.errors(), document) from None


def _keys(error: ErrorDetails, document: Any) -> list[str | int]:
    """The error's place in the document, less the names that Pydantic gives to the members of unions."""
    keys: list[str | int] = []
    for key in error["loc"]:
        if (isinstance(document, dict) and key in document) or (
            isinstance(document, list) and isinstance(key, int) and key < len(document)
        ):
            keys.append(key)
            document = document[key]  # type: ignore[index]
    return keys + list(error["loc"][-1:]) if error["type"] == "missing" else keys


def _explained(error: ErrorDetails, errors: list[ErrorDetails], document: Any) -> InputError:
    keys = _keys(error, document)
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    match error["type"]:
        case "extra_forbidden":
            known = {name for section in _sections(Section) for name in section.model_fields} - {keys[-1]}
            fix = f"{nearest(str(keys[-1]).lower(), known)}Correct it, move it to its own table, or remove it."
            return InputError("this key is unknown here", fix, field=field)
        case "missing":
            return InputError("this key is missing", "Add it; `defeater init` writes a commented example.", field=field)
        case "value_error":
            return InputError("these values do not fit together", f"Please {error['ctx']['error']}.", field=field)
    wanted = dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in errors if _keys(e, document) == keys)
    expected = "; or ".join(wanted).replace("tuple", "list").replace("Tuple", "List")
    return InputError(f"{repr(error['input'])[:80]} is not allowed", f"Expected: {expected}.", field=field)


def _sections(base: type[Section]) -> Iterator[type[Section]]:
    for section in base.__subclasses__():
        yield section
        yield from _sections(section)
