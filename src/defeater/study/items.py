"""Item files, and the checks that keep splits apart."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from defeater.errors import InputError
from defeater.study.item import Item, fingerprint
from defeater.study.tables import column_name, read_lines, read_table

MAX_ITEMS = 200_000
MAX_PROMPT_CHARACTERS = 100_000

# A file, or the items themselves: each a prompt, or a table with the columns of a file.
ItemSource = str | tuple[str | dict[str, Any], ...]

_ANSWER_COLUMN = re.compile(r"(target|contrast)(_?\d+)?")


def read_items(source: ItemSource, split: str, folder: Path) -> list[Item]:
    rows: Iterable[tuple[str, Any]]
    if isinstance(source, str):
        file = folder / source
        rows = ((f"line {number}", row) for number, row in _rows(file))
    else:
        file = folder / "study.toml"
        rows = ((f"items.{split}[{index}]", row) for index, row in enumerate(source))

    items: dict[str, Item] = {}
    first_with_prompt: dict[str, Item] = {}
    for place, row in rows:
        if len(items) == MAX_ITEMS:
            raise InputError(f"it has more than {MAX_ITEMS:,} items", "Use a sample of them.", file)
        item = _item(row, f"{split}-{len(items) + 1}", file, place)
        if item.id in items:
            raise InputError(f"the id {item.id!r} is used twice", "Give each item its own id.", file, place)
        twin = first_with_prompt.setdefault(fingerprint(item.prompt), item)
        if twin is not item and (item.group is None or item.group != twin.group):
            raise InputError(
                f"the prompt {item.prompt[:60]!r} repeats item {twin.id}, and a copy is not new evidence",
                "Remove one, or give both the same `group`.",
                file,
                place,
            )
        items[item.id] = item
    if not items:
        raise InputError("it has no items", "Write one prompt a line.", file, f"items.{split}")
    return list(items.values())


def refuse_overlap(splits: Mapping[str, list[Item]]) -> None:
    home: dict[str, str] = {}
    for split, items in splits.items():
        for item in items:
            if (other := home.setdefault(fingerprint(item.prompt), split)) != split:
                raise InputError(
                    f"the {split} and {other} items overlap: both have {item.prompt[:60]!r}",
                    "Remove it from one. What is chosen on one split must be tested on another.",
                    field=f"items.{split}",
                )


def answers_in(cells: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A row's targets and contrasts, from as many columns or lists as it has."""
    answers: dict[str, list[Any]] = {"target": [], "contrast": []}
    for name, value in cells.items():
        if match := _ANSWER_COLUMN.fullmatch(name):
            answers[match[1]] += value if isinstance(value, list) else [value]
    return answers


def _rows(file: Path) -> Iterator[tuple[int, Any]]:
    match file.suffix.lower():
        case ".txt":
            yield from read_lines(file)
        case ".csv" | ".tsv":
            yield from ((row.line, row.cells) for row in read_table(file, ["prompt"]).verbatim_rows())
        case ".jsonl":
            for number, line in read_lines(file):
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    fix = 'Write one object a line, such as {"prompt": "The"}.'
                    raise InputError(f"it is not JSON ({error})", fix, file, f"line {number}") from None
        case _:
            raise InputError("items cannot be read from this kind of file", "Use .txt, .csv, .tsv or .jsonl.", file)


def _item(row: Any, default_id: str, file: Path, place: str) -> Item:
    cells = {column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {"prompt": row}
    prompt = cells.pop("prompt", None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError("the prompt is empty or is not text", "Write a prompt, or remove the item.", file, place)
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters", "Shorten it.", file, place)

    given = {name: value for name, value in cells.items() if value not in (None, "")}
    answers = {side: list(map(str, values)) for side, values in answers_in(given).items()}
    columns = {name: str(value) for name, value in given.items() if not _ANSWER_COLUMN.fullmatch(name)}
    if re.search(
        "[\ud800-\udfff]", "".join([prompt, *columns, *columns.values(), *answers["target"], *answers["contrast"]])
    ):
        raise InputError("it holds half of a Unicode surrogate pair", "Write the whole character.", file, place)

    def label(name: str) -> str | None:
        return columns.pop(name, "").strip() or None

    return Item(
        id=label("id") or default_id,
        prompt=prompt,
        target=tuple(answers["target"]),
        contrast=tuple(answers["contrast"]),
        group=label("group"),
        stratum=label("stratum"),
        columns=columns,
    )
