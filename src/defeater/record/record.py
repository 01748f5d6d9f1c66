"""A frozen study and the steps recorded under its current lock."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from defeater.errors import ChangedError, InputError, blaming
from defeater.record.files import inside, json_bytes, sha256
from defeater.record.journal import JOURNAL, RECORD, RESTORE, Entry, Journal
from defeater.record.lock import FORMAT, LOCK, Lock, renamed
from defeater.study.base import HELD_OUT, Study
from defeater.study.item import Item, fingerprint
from defeater.study.load import parse_study, validated

RECEIPT = "receipt.json"
BUNDLE = "bundle.json"
EXPLORED = "explored.jsonl"  # every candidate looked at; outside the manifest, like reports
EXPLORATORY = "exploratory"  # holds one record for each exploratory run
ITEMS, PLACES, SALT = "items.json", "places.json", "salt"

# JSON values and arrays by name. Under a key that is a file name, bytes or a Path to copy: see `Record.file`.
Step = dict[str, Any]


@dataclass(frozen=True)
class Seal:
    """Proof that the choices are on record. Only `Record` makes one."""

    entry: Entry
    choices: Step


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = Journal(folder)
        if not self.journal.entries:
            if is_frozen(folder):
                raise ChangedError("it is missing or empty", RESTORE, folder / JOURNAL)
            raise InputError("this is not a frozen study", f"Freeze it first: defeater freeze {folder}", folder)

    @property
    def generation(self) -> int:
        """1 for the first lock, and one more for each amendment."""
        return sum(entry.event == "freeze" for entry in self.journal.entries)

    @property
    def entries(self) -> list[Entry]:
        """From the current lock's freeze on."""
        entries = self.journal.entries
        return entries[max((index for index, entry in enumerate(entries) if entry.event == "freeze"), default=0) :]

    @property
    def finished(self) -> bool:
        return any(entry.event == "finish" for entry in self.entries)

    @cached_property
    def withheld(self) -> list[str]:
        """What a bundle leaves out: files of the record by path, the user's files and weights by field."""
        return list(json.loads(self.content(BUNDLE))["withheld"]) if self.has("bundle") else []

    @property
    def base(self) -> Path:
        """The folder that the study's paths are relative to."""
        return self.folder.resolve().parents[1] if self.lock.exploratory else self.folder

    @cached_property
    def lock(self) -> Lock:
        document = json.loads(self.content(LOCK))
        if document["format"] > FORMAT:
            raise InputError(f"its format, {document['format']}, is newer than this release", "Upgrade defeater.", LOCK)
        places = self.own(PLACES)
        known = json.loads(self.content(places)) if self.journal.path(places).is_file() else {}
        with blaming(self.folder / LOCK):
            return validated(Lock, renamed(document, known))

    @cached_property
    def study(self) -> Study:
        with blaming(self.folder / LOCK):
            return parse_study(self.lock.study)

    def own(self, name: str) -> str:
        """The path, within the study, of a file that belongs to the current lock."""
        return f"{RECORD}/{self.generation}/{name}"

    def content(self, name: str) -> bytes:
        """A recorded file's bytes. Nothing is read that does not match the journal."""
        path = self.journal.path(name)
        digest = next((entry.files[name] for entry in reversed(self.journal.entries) if name in entry.files), None)
        if not path.is_file():
            raise ChangedError("it is missing", RESTORE, path)
        if sha256(content := path.read_bytes()) != digest:
            raise ChangedError("it has changed since it was recorded", RESTORE, path)
        return content

    def items(self, split: str) -> list[Item]:
        """A split that is not held out; empty if the study has none of that name."""
        if split == HELD_OUT:
            raise PermissionError("held-out items open only with a seal")
        return self._splits.get(split, [])

    def held_out(self, seal: Seal) -> list[Item]:
        """The one way to the held-out items. That they were opened goes on record first."""
        if seal.entry.event != "seal" or seal.entry not in self.entries:
            raise PermissionError("that seal is not this record's")
        if not self.has(HELD_OUT):
            self._append("open", HELD_OUT, {})
        if self.entries.index(self.entry(HELD_OUT)) < self.entries.index(seal.entry):
            raise ChangedError("the held-out items were opened before the seal", RESTORE, self.folder / JOURNAL)
        return self._splits[HELD_OUT]

    def size(self, split: str) -> int:
        return len(self._splits[split])

    def held_out_fingerprints(self) -> frozenset[str]:
        """Enough to keep the held-out items out of training, and no more."""
        return frozenset(fingerprint(item.prompt) for item in self._splits[HELD_OUT])

    def has(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def read(self, name: str) -> Step:
        files = self.entry(name).files
        step: Step = {}
        if (path := self.own(f"{name}.json")) in files:
            step |= json.loads(self.content(path))
        if (path := self.own(f"{name}.safetensors")) in files:
            step |= load(self.content(path))
        return step

    def file(self, step: str, name: str = "") -> Path:
        """Where a step's file, or its folder of files, is kept."""
        return inside(self.folder, self.own(f"{step}/{name}"))

    def step(self, name: str, compute: Callable[[], Mapping[str, Any]], event: str = "step") -> Step:
        """Compute and record it, unless it is on record. It is always read back, so a resumed run sees the same."""
        if not self.has(name):
            self._append(event, name, self._files(name, compute()))
        return self.read(name)

    def seal(self, choices: Mapping[str, Any]) -> Seal:
        self.step("seal", lambda: choices, event="seal")
        return self.sealed()

    def sealed(self) -> Seal:
        return Seal(self.entry("seal"), self.read("seal"))

    def refuse_other_seal(self, choices: Mapping[str, Any]) -> None:
        if choices != self.sealed().choices:
            raise ChangedError("its seal is not the one that the protocol gives", RESTORE, self.folder)

    def scratch(self) -> Path:
        """A folder for checkpoints, outside the manifest. It outlives a crash and is removed at the finish."""
        return inside(self.folder, self.own(".scratch/work"))

    def finish(self, verdict: dict[str, Any]) -> None:
        manifest = self.journal.manifest()
        receipt = {
            "format": FORMAT,
            "lock": manifest[LOCK],
            "inputs": {field: frozen.sha256 for field, frozen in self.lock.inputs.items()},
            "items": self.lock.items,
            "journal": self.journal.head,
            "files": {path: digest for entry in self.entries[1:] for path, digest in entry.files.items()},
            "verdict": verdict,
        }
        shutil.rmtree(self.scratch().parent, ignore_errors=True)
        self._append("finish", "receipt", {RECEIPT: json_bytes(receipt)})

    @cached_property
    def _splits(self) -> dict[str, list[Item]]:
        def item(row: dict[str, Any]) -> Item:
            target, contrast = (tuple(row.pop(side, ())) for side in ("target", "contrast"))
            return Item(target=target, contrast=contrast, **row)

        return {split: list(map(item, rows)) for split, rows in json.loads(self.content(self.own(ITEMS))).items()}

    def entry(self, name: str) -> Entry:
        for entry in self.entries:
            if entry.name == name:
                return entry
        raise ChangedError(f"the step {name!r} is not on record", RESTORE, self.folder / JOURNAL)

    def _append(self, event: str, name: str, files: Mapping[str, bytes | Path]) -> None:
        if self.finished:
            raise ChangedError(f"the run is finished, yet {name!r} is not on record", RESTORE, self.folder / JOURNAL)
        self.journal.append(event, name, files)

    def _files(self, name: str, step: Mapping[str, Any]) -> dict[str, bytes | Path]:
        files = {f"{name}/{key}": value for key, value in step.items() if isinstance(value, bytes | Path)}
        arrays = {key: np.array(value, order="C") for key, value in step.items() if isinstance(value, np.ndarray)}
        data = {key: value for key, value in step.items() if not isinstance(value, bytes | Path | np.ndarray)}
        if arrays:
            files[f"{name}.safetensors"] = save(arrays)
        if data:
            files[f"{name}.json"] = json_bytes(data)
        return {self.own(path): content for path, content in files.items()}


def is_frozen(folder: Path) -> bool:
    return any((folder / name).exists() for name in (LOCK, JOURNAL, RECEIPT))
