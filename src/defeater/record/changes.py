"""Naming what differs from the lock and the journal."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from defeater.errors import ChangedError, InputError
from defeater.record.files import sha256
from defeater.record.hub import listing
from defeater.record.journal import JOURNAL, RECORD, RESTORE
from defeater.record.lock import aliases, commitment
from defeater.record.record import ITEMS, RECEIPT, SALT, Record
from defeater.study.base import PRIVATE_FILE, STUDY_FILE
from defeater.study.load import read_toml


def refuse_changed(record: Record) -> None:
    """Neither what was recorded nor what the user wrote may differ."""
    refuse_altered(record)
    refuse_edited(record)


def refuse_altered(record: Record) -> None:
    """Every recorded file must be as the journal says, and the record must hold no other."""
    folder, manifest = record.folder, record.journal.manifest()

    def fault(name: str) -> str:
        path = record.journal.path(name)
        if not path.is_file():
            return "" if name in record.withheld else f"{name} is missing"
        return "" if sha256(path) == manifest[name] else f"{name} has changed"

    with ThreadPoolExecutor() as threads:
        faults = list(filter(None, threads.map(fault, manifest)))
    present = [f"{RECORD}/{name}" for name in listing(folder / RECORD)] + [RECEIPT] * (folder / RECEIPT).exists()
    known = {JOURNAL, *manifest, *record.journal.entries[-1].files}
    faults += [f"{name} is not in the journal, which may have been cut" for name in present if name not in known]
    if faults:
        raise ChangedError(_summary(faults), RESTORE, folder)
    # A timestamp covers the lock alone, so the lock must vouch for the items.
    if record.lock.items != manifest.get(record.own(ITEMS)):
        raise ChangedError("these are not the items that the lock names", RESTORE, folder / record.own(ITEMS))


def refuse_edited(record: Record) -> None:
    if changes := edits(record):
        raise ChangedError(
            f"since the freeze, {_summary(changes)}",
            f"Undo that ({record.own(STUDY_FILE)} is the study as frozen), "
            f'or amend the study: defeater freeze {record.folder} --amend "the reason"',
            record.folder,
        )


def edits(record: Record) -> list[str]:
    """What the user has changed among the files that they wrote."""
    changes = []
    for field, frozen in record.lock.inputs.items():
        path, name = record.base / frozen.path, aliases([frozen.path]).get(frozen.path, frozen.path)
        if not path.is_file():
            changes += [f"{name} is missing"] * (field not in record.withheld)
        elif sha256(path) != frozen.sha256:
            keys = _edited_keys(record) if frozen.path == STUDY_FILE else []
            changes.append(f"{name} has changed" + (f" ({', '.join(keys)})" if keys else ""))
    private = record.base / PRIVATE_FILE
    if not private.is_file():
        changes += [f"{PRIVATE_FILE} is missing"] * bool(record.lock.private and PRIVATE_FILE not in record.withheld)
    elif (
        record.lock.private
        and record.own(SALT) not in record.withheld
        and commitment(record.content(record.own(SALT)), private.read_bytes()) != record.lock.private
    ):
        changes.append(f"{PRIVATE_FILE} has changed")
    return changes


def _edited_keys(record: Record) -> list[str]:
    try:
        old, new = (dict(_flat(read_toml(record.folder / name))) for name in (record.own(STUDY_FILE), STUDY_FILE))
    except InputError:
        return []

    def shown(value: Any) -> str:
        if isinstance(value, str):
            value = aliases([value]).get(value, value)  # this text goes into an amendment's lock
        return "unset" if value is None else text if len(text := repr(value)) <= 40 else f"{text[:39]}…"

    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key}: {shown(old.get(key))} -> {shown(new.get(key))}" for key in keys] or ["only in comments or layout"]


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _summary(faults: list[str], most: int = 8) -> str:
    return "; ".join(faults[:most]) + (f"; and {len(faults) - most} more" if len(faults) > most else "")
