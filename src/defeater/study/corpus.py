"""Training text, streamed a document at a time from files and hub data sets."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

from defeater.errors import InputError, missing_extra
from defeater.study.item import Item, fingerprint
from defeater.study.positions import Positions
from defeater.study.sae import HUB_PREFIX, Recipe

_LONGEST_LINE = 2**16  # characters: a longer line of a text file is read as several
_LONGEST_RECORD = 2**26
_OPENING_WORDS = 64
_DATA_SET = re.compile(r"(?P<name>[^:@#]+)(:(?P<config>[^@#]+))?(@(?P<revision>[^#]+))?(#(?P<column>.+))?")


@dataclass(frozen=True)
class Diet:
    """What a family of SAEs is trained on, and what it must never see."""

    recipe: Recipe
    task_items: Sequence[Item]
    held_out: AbstractSet[str]  # fingerprints
    base: Path  # the folder that the corpus's paths are relative to
    positions: Positions  # of a picture

    def documents(self) -> Iterator[str]:
        """The sources' documents in turns, so that a small budget of tokens still reaches all of them."""
        streams = [
            _data_set(source.removeprefix(HUB_PREFIX)) if source.startswith(HUB_PREFIX) else _file(self.base / source)
            for source in self.recipe.corpus
        ]
        for turn in zip_longest(*streams, fillvalue=""):
            yield from (text for text in turn if text.strip() and not is_held_out(text, self.held_out))

    def identity(self) -> list[object]:
        """Changes whenever the text could."""
        sources = [name if name.startswith(HUB_PREFIX) else _digest(self.base / name) for name in self.recipe.corpus]
        return [sources, [item.prompt for item in self.task_items], sorted(self.held_out), repr(self.positions)]


def is_held_out(text: str, held_out: AbstractSet[str]) -> bool:
    """Whether the text, one of its lines, or the opening of either is a held-out prompt.

    Openings count because a causal model's activations there are exactly the prompt's own.
    """
    if not held_out:
        return False
    for part in {text, *text.splitlines()}:
        ends = [word.end() for word in islice(re.finditer(r"\w+|\S", part), _OPENING_WORDS)]
        if any(fingerprint(part[:end]) in held_out for end in [*ends, len(part)]):
            return True
    return False


def _digest(path: Path) -> str:
    if not path.is_file():
        raise InputError("there is no such file", f"Name a .txt or .jsonl file, or {HUB_PREFIX}owner/name.", path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file(path: Path) -> Iterator[str]:
    records = path.suffix.lower() == ".jsonl"
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(partial(file.readline, _LONGEST_RECORD if records else _LONGEST_LINE), "")
            for number, line in enumerate(lines, 1):
                yield _record(line, path, number) if records and line.strip() else line.removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text", "Save the corpus as UTF-8, a document a line.", path) from error


def _record(line: str, path: Path, number: int) -> str:
    try:
        return json.loads(line)["text"].encode().decode()
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        fix = 'Write one object a line, such as {"text": "The"}.'
        raise InputError("it is not a JSON object with a `text` string", fix, path, f"line {number}") from error


def _data_set(name: str) -> Iterator[str]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise missing_extra("datasets", "Streaming a hub data set") from None
    fix = f"Write it as {HUB_PREFIX}owner/name[:config][@revision][#column], and check the network."
    if not (parts := _DATA_SET.fullmatch(name)):
        raise InputError(f"{name!r} names no data set", fix)
    column = parts["column"] or "text"
    try:
        rows = load_dataset(parts["name"], parts["config"], split="train", streaming=True, revision=parts["revision"])
        for row in rows:
            if not isinstance(text := row.get(column, ...), str | None):
                raise ValueError(f"it has no column {column!r} of text, only {', '.join(row)}")
            yield text or ""
    except Exception as error:  # the library passes on whatever its readers and its HTTP client raise
        raise InputError(f"the data set {name!r} cannot be streamed ({error})", fix) from error
