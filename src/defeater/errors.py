"""The failures that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class DefeaterError(Exception):
    """Says which file and field are at fault, why, and what to do."""

    exit_code = 2

    def __init__(self, cause: str, fix: str, file: str | Path | None = None, field: str | None = None) -> None:
        self.cause, self.fix, self.file, self.field = cause, fix, file, field

    def __str__(self) -> str:
        return ": ".join(str(part) for part in (self.file, self.field, self.cause) if part) + f".\n{self.fix}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.fix, self.file, self.field)


class InputError(DefeaterError, ValueError):
    """Bad input or usage."""


class ChangedError(DefeaterError):
    """Something differs from what was frozen or recorded."""

    exit_code = 3


@contextmanager
def blaming(file: str | Path | None = None, field: str | None = None) -> Iterator[None]:
    """Name the file and field in errors from lower layers, which know only the cause and the fix."""
    try:
        yield
    except DefeaterError as error:
        error.file, error.field = error.file or file, error.field or field
        raise


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing."""
    matches = get_close_matches(word, list(choices), n=1)
    return f"Did you mean {matches[0]!r}? " if matches else ""


def missing_extra(extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs the {extra!r} extra, which is not installed",
        f'In a clone of defeater, run: pip install ".[{extra}]"',
    )
