"""The one reader of users' text files and tables, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from defeater.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
_ENCODINGS = "utf-8", "utf-16le", "utf-16be", "windows-1252"
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 20
_FENCE = "```"  # closes a table that was pasted from Markdown; the one that opens it is a title row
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
    padded: bool = False  # whether the header has a space after each separator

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

    def verbatim_rows(self) -> list[Row]:
        """For tables of prompts and answers, where a leading space is part of the text."""
        if self.padded and all(cell[:1] in ("", " ") for row in self.rows for cell in list(row.cells.values())[1:]):
            raise InputError(
                "every separator has a space after it, which may or may not belong to the text",
                "Take those spaces out of the header, and out of every cell that should not begin with one.",
                self.path,
            )
        return self.rows


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError("there is no such file", "Correct the path, or create the file.", path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB", "Keep only the rows that are needed.", path)
    return path.read_bytes()


def read_text(path: Path) -> str:
    from bs4.dammit import UnicodeDammit

    # It tries a byte-order mark and then these in turn. Statistical detectors garble short files, even valid UTF-8.
    decoded = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text or (text and decoded.original_encoding not in _ENCODINGS):
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252", "Save it as UTF-8 text or CSV.", path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank, less only their line ends."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, line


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
            blank = not any(cell.strip() for cell in cells) or cells == [_FENCE]
            if blank or (header[0] in column_name(cells[0]) and _names(cells) == header):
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
    _, *after_separators = next(_lines_after(text, start - 1)).split(separator)
    return Table(names, rows, path, bool(after_separators) and all(cell.startswith(" ") for cell in after_separators))


def _lines_after(text: str, count: int) -> Iterator[str]:
    return islice(io.StringIO(text), count, None)


def _find_header(text: str, required: Sequence[str], path: Path) -> tuple[str, int, list[str]]:
    lines = [
        (number, line) for number, line in enumerate(islice(_lines_after(text, 0), _TITLE_ROWS), 1) if line.strip()
    ]
    readings = [_as_header(line, required) for _, line in lines]
    fits = [set(required) <= set(header) for _, header in readings]
    if True not in fits:
        closest = max((header for _, header in readings), key=lambda names: len(set(names) & set(required)), default=[])
        missing = ", ".join(name for name in required if name not in closest)
        raise InputError(
            f"no header row names the column {missing}", f"Start the table with: {','.join(required)}", path
        )
    at = fits.index(True)
    at += fits[at + 1 : at + 2] == [True]  # the first was a title that happens to name a column
    return readings[at][0], lines[at][0], readings[at][1]


def _as_header(line: str, required: Sequence[str]) -> tuple[str, list[str]]:
    """The separator under which the line names the most required columns, and the names that it then gives."""

    def names(separator: str) -> list[str]:
        return _names(next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)))

    # A table of one column has no separator, so its cells may hold commas without quotes.
    separator = max(_NO_SEPARATOR + _SEPARATORS, key=lambda mark: len(set(names(mark)) & set(required)))
    return separator, names(separator)


def _names(cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
