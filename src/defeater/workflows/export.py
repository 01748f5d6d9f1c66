"""A finished study's held-out measurements, as a table."""

from os import PathLike
from pathlib import Path
from typing import TextIO

from defeater.errors import InputError
from defeater.protocols.kinds import kind
from defeater.workflows.verify import finished_record


def export(folder: str | PathLike[str], stream: TextIO) -> None:
    record = finished_record(Path(folder))
    if not record.has("seal"):
        cause = "the study stopped before any held-out item was measured"
        raise InputError(cause, "See why: defeater verify", record.folder)
    kind(record.study.kind).export(record, stream)
