"""CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np

# A spreadsheet runs text that starts so, unless an apostrophe comes first. Doubling one that is there keeps it.
_LIVE = re.compile(r"'*[-=+@\s\uff0b\uff0d\uff1d\uff20]")


def write_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]], stream: TextIO) -> None:
    """CSV in which no cell is a live formula, and numbers keep every digit. None is an empty cell."""

    def inert(cell: Any) -> Any:
        text = isinstance(cell, str) or cell == -np.inf
        return f"'{cell}" if text and _LIVE.match(str(cell)) else cell

    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([inert(cell) for cell in row] for row in rows)


def unescaped(text: str) -> str:
    text = text.strip()
    return text[1:] if text.startswith("'") and _LIVE.match(text) else text
