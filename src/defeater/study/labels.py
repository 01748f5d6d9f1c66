"""The claims of an audit: from a plain table or a Neuronpedia export, and the words that a label stands for."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from defeater.errors import InputError
from defeater.study.items import answers_in
from defeater.study.section import Index, Section, Text, Texts
from defeater.study.tables import MAX_FILE_BYTES, column_name, read_bytes, read_lines, read_table, read_text

_WORD = re.compile(r"[^\W_]+(?:['\u2019-][^\W_]+)*")
_QUOTED = re.compile(r"(?<!\w)['\"\u2018\u201c]([^\"\u201c\u201d]+?)[,.]?['\"\u2019\u201d](?!\w)")
_FUNCTION_WORDS = """
a about above after again against all also an and another any are around as at back be because been before being
between both but by can could did do does down during each either even ever every few for from had has have he her here
him his how however i if in into is it its just like many may me might more most much must my no nor not now of off on
once one only onto or other others our out over own same several shall she should since so some still such than that the
their them then there these they this those though through to too under until up upon us very was we were what when
where whether which while who whom whose why will with within without would yet you your
"""
# How explanations talk about text, as in "references to dogs", and not what the text is about.
_FRAMING_WORDS = """
associated concept concepts concerning containing context contexts denoting describing description descriptions
discussing discussions especially expressing expressions feature form forms including indicate indicating instance
instances involving latent mention mentions neuron occurrence occurrences often particularly pertaining phrase phrases
reference references referring regarding related relating specific specifically term terms text token tokens topics used
variations various word words
"""
_EMPTY_WORDS = frozenset((_FUNCTION_WORDS + _FRAMING_WORDS).split())


class Label(Section):
    """One claim: that steering along `latent` raises the metric, aimed at `target`."""

    latent: Index
    label: Text
    target: Texts = ()  # none: the metric's own, filled in from the label
    contrast: Texts = ()

    def words(self) -> list[str]:
        """What the label quotes, or else its words less those that name nothing."""
        quoted = [text.strip() for text in _QUOTED.findall(self.label) if text.strip()]
        plain = [word for word in _WORD.findall(self.label) if word.casefold() not in _EMPTY_WORDS]
        return list(dict.fromkeys(quoted or plain))

    def filled(self, patterns: tuple[Any, ...]) -> tuple[Any, ...]:
        """The patterns with `{label}` filled in. One that holds `{word}` is repeated for each of the label's words."""

        def fill(pattern: str, word: str) -> str:
            return re.sub(r"\{(label|word)\}", lambda match: self.label if match[1] == "label" else word, pattern)

        return tuple(
            fill(pattern, word) if isinstance(pattern, str) else pattern
            for pattern in patterns
            for word in (self.words() if "{word}" in str(pattern) else [""])
        )


def read_labels(path: Path, only: frozenset[int]) -> Iterator[tuple[str, str, Label]]:
    """Each row's place in the file, the Neuronpedia source that it names if any, and its claim."""
    for place, row in _rows(path):
        if not isinstance(row, dict):
            raise InputError("it is not an object", 'Write it like {"latent": 12, "label": "dogs"}.', path, place)
        cells = {column_name(key): value for key, value in row.items() if value not in (None, "")}
        latent, label = cells.get("latent", cells.get("index", "")), cells.get("label", cells.get("description"))
        if not re.fullmatch(r"[0-9]{1,15}", str(latent).strip()):
            raise InputError(f"{str(latent)[:40]!r} is not a latent's id", "Write a whole number.", path, place)
        if only and int(latent) not in only:
            continue
        answers = answers_in(cells)
        texts = [label, *answers["target"], *answers["contrast"]]
        if not all(isinstance(text, str) and text and not re.search("[\ud800-\udfff]", text) for text in texts):
            raise InputError(
                "the label or an answer is empty or is not text", "Write it, or drop the row.", path, place
            )
        source = "/".join(str(cells[key]) for key in ("modelid", "layer") if key in cells)
        yield place, source, Label(latent=int(latent), label=str(label).strip() or str(label), **answers)


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    match path.suffix.lower():
        case ".csv" | ".tsv":
            table = read_table(path, ["latent", "label"])
            rows = (
                table.verbatim_rows()
                if any(name.startswith(("target", "contrast")) for name in table.columns)
                else table.rows
            )
            for row, latent in zip(rows, table.whole_numbers("latent"), strict=True):
                yield f"line {row.line}", row.cells | {"latent": latent}
        case ".jsonl" | ".gz":
            lines = read_lines(path) if path.suffix.lower() == ".jsonl" else enumerate(_unzipped(path).splitlines(), 1)
            yield from ((f"line {n}", _json(line, path, f"line {n}")) for n, line in lines if line.strip())
        case ".json":
            document = _json(read_text(path), path, None)
            rows = document.get("explanations", [document]) if isinstance(document, dict) else document
            yield from ((f"entry {n}", row) for n, row in enumerate(rows if isinstance(rows, list) else [rows], 1))
        case _:
            fix = "Use .csv, .tsv, .json, .jsonl or .jsonl.gz."
            raise InputError("labels cannot be read from this kind of file", fix, path)


def _unzipped(path: Path) -> bytes:
    zipped = io.BytesIO(read_bytes(path))
    try:
        with gzip.open(zipped) as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"it cannot be unzipped ({error})", "Download it again.", path) from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"it unzips to more than {MAX_FILE_BYTES >> 20} MiB", "Keep only the rows to audit.", path)
    return content


def _json(text: str | bytes, path: Path, place: str | None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({error})", "Mend it, or export it again.", path, place) from None
