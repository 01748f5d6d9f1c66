"""The one reader of users' text files and tables, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from defeater.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 20
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]  # by column name, in lower case; the text is as it was written


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]
    path: Path

    def numbers(self, column: str) -> list[float | None]:
        """A column's values, with None for an empty cell. The decimal mark is a point or a comma throughout."""
        cells = [row.cells[column].strip().replace("\N{MINUS SIGN}", "-") for row in self.rows]
        commas = [cell for cell in cells if "," in cell]
        mixed = any("." in cell for cell in cells) or all(_THOUSANDS.fullmatch(cell) for cell in commas)
        values: list[float | None] = []
        for row, cell in zip(self.rows, cells, strict=True):
            if "," in cell and mixed:
                cause = f"the comma in {cell!r} could mark decimals or thousands"
                raise InputError(
                    cause, "Use a decimal point, and no grouping.", self.path, f"line {row.line}, {column}"
                )
            try:
                values.append(float(cell.replace(",", ".")) if cell else None)
            except ValueError:
                cause = f"{cell[:40]!r} is not a number"
                raise InputError(cause, "Write it like -1.25.", self.path, f"line {row.line}, {column}") from None
        return values

    def whole_numbers(self, column: str) -> list[int | None]:
        values = self.numbers(column)
        for row, value in zip(self.rows, values, strict=True):
            if value is not None and not (value.is_integer() and 0 <= value < 2**53):
                cause = f"{row.cells[column][:40]!r} is not a whole number from 0 up"
                raise InputError(cause, "Write it like 12.", self.path, f"line {row.line}, {column}")
        return [None if value is None else int(value) for value in values]


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError("there is no such file", "Correct the path, or create the file.", path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB", "Keep only the rows that are needed.", path)
    return path.read_bytes()


def read_text(path: Path) -> str:
    # Unrestricted, the detector takes short Windows-1252 files for rarer code pages.
    match = from_bytes(read_bytes(path), cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match).removeprefix("\ufeff")):
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252", "Save it as UTF-8 text or CSV.", path)
    return text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank, less only their line ends."""
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if line.strip():
            yield number, line.removesuffix("\n")


def column_name(text: str) -> str:
    return "_".join(text.casefold().replace("-", " ").split())


def read_table(path: Path, required: Sequence[str]) -> Table:
    """The rows under the first line that names all the `required` columns, whatever separates them."""
    text = read_text(path)
    separator, start, header = _find_header(text, required, path)
    names = [name for name in header if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two columns are named {repeated[0]!r}", "Rename or remove one.", path, f"line {start}")

    rows = []
    reader = csv.reader(_lines_after(text, start), delimiter=separator, strict=True)
    try:
        for cells in reader:
            line = start + reader.line_num
            if not any(cell.strip() for cell in cells) or [column_name(cell) for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"it has {len(cells)} cells, and the header has {len(header)}",
                    f"Put double quotes around any cell that holds a {separator!r}.",
                    path,
                    f"line {line}",
                )
            cells += [""] * (len(header) - len(cells))
            rows.append(Row(line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    except csv.Error as error:
        fix = 'A cell that starts with a quote must end with one; write a quote inside it as "".'
        raise InputError(
            f"it cannot be read as a table ({error})", fix, path, f"line {start + reader.line_num}"
        ) from None
    return Table(names, rows, path)


def _lines_after(text: str, count: int) -> Iterator[str]:
    return islice(io.StringIO(text, newline=None), count, None)


def _find_header(text: str, required: Sequence[str], path: Path) -> tuple[str, int, list[str]]:
    seen: list[str] = []
    for number, line in enumerate(islice(_lines_after(text, 0), _TITLE_ROWS), 1):
        # A table of one column has no separator, so its cells may hold commas without quotes.
        for separator in _NO_SEPARATOR + _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            if set(required) <= set(header):
                return separator, number, header
            seen = max(seen, header, key=lambda names: len(set(names) & set(required)))
    missing = ", ".join(name for name in required if name not in seen)
    raise InputError(f"no header row names the column {missing}", f"Start the table with: {','.join(required)}", path)
