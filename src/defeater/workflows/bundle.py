"""A copy of a finished study that a stranger can verify, with nothing private in it."""

import re
import shutil
import tempfile
from os import PathLike
from pathlib import Path

from defeater.errors import InputError
from defeater.record.files import json_bytes
from defeater.record.journal import JOURNAL, Journal
from defeater.record.lock import leaves_folder
from defeater.record.privacy import giveaways
from defeater.record.record import BUNDLE, EXPLORED, PLACES, SALT, Record
from defeater.study.base import PRIVATE_FILE, STUDY_FILE
from defeater.study.tables import read_text
from defeater.workflows.verify import finished_record

_BINARY = (".safetensors", ".png", ".tsr", ".npy", ".npz", ".pt", ".pth", ".bin")


def bundle(folder: str | PathLike[str], out: str | PathLike[str]) -> list[str]:
    """Copy the record to the new folder `out`. Returns what was withheld, which the copy's journal also lists."""
    record, out = finished_record(Path(folder)), Path(out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError("it exists already", "Name a new folder for the bundle.", out)
    names, withheld = _contents(record)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        copy = Path(scratch) / "bundle"
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(record.journal.path(name), copy / name)
        Journal(copy).append("bundle", "bundle", {BUNDLE: json_bytes({"withheld": withheld})})
        copy.replace(out)
    return withheld


def _contents(record: Record) -> tuple[list[str], list[str]]:
    """The files to copy, and what is withheld: files of the record by path, the user's files and weights by field."""
    lock, folder = record.lock, record.folder
    paths, _, personal = giveaways(record)

    def reveals(name: str, pattern: re.Pattern[str]) -> bool:
        return not name.endswith(_BINARY) and bool(pattern.search(read_text(record.journal.path(name))))

    def is_shareable(name: str) -> bool:
        # A link could bring along any file of this machine.
        local = not leaves_folder(name) and (folder / name).resolve().is_relative_to(folder.resolve())
        return local and (folder / name).is_file() and not reveals(name, personal)

    names, withheld = [JOURNAL], [PRIVATE_FILE] * bool(lock.private)
    for name in record.journal.manifest():
        if Path(name).name in (SALT, PLACES) or (name.endswith(STUDY_FILE) and not is_shareable(name)):
            withheld.append(name)
        elif reveals(name, paths):
            cause = "it names a path on this machine, and verifying needs it"
            raise InputError(cause, "Take the path out of the study's text, and amend the study.", folder / name)
        else:
            names.append(name)

    optional = {field: [frozen.path] for field, frozen in lock.inputs.items()}
    for field, pin in lock.pins.items():
        if pin.commit is None:  # an SAE is small, and lets a stranger recompute; models stay behind
            single = (folder / pin.source).is_file()
            files = [pin.source] if single else [f"{pin.source}/{name}" for name in pin.files]
            optional[f"{field}.source"] = files if field in lock.saes else []
    for field, files in optional.items():
        if files and all(map(is_shareable, files)):
            names += files
        else:
            withheld.append(field)
    return names + [EXPLORED] * is_shareable(EXPLORED), withheld
