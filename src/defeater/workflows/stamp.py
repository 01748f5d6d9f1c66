"""Outside proof of order, asked for by the user and checked by a stranger."""

from os import PathLike
from pathlib import Path

from defeater.errors import blaming
from defeater.record.changes import refuse_altered, refuse_edited
from defeater.record.lock import LOCK
from defeater.record.record import RECEIPT, Record
from defeater.record.stamps import attested_time, request_stamp
from defeater.study.base import HELD_OUT


def stamp(folder: str | PathLike[str], authority: str) -> list[str]:
    """Timestamp the lock, and the receipt once there is one, unless that is done. Returns those stamped now."""
    record = Record(Path(folder))
    with record.journal.writing():
        refuse_altered(record)
        refuse_edited(record)
        due = [name for name in [LOCK, *[RECEIPT] * record.finished] if not record.has(_token(name))]
        for name in due:
            reply = request_stamp(record.content(name), authority)
            record.journal.append("stamp", _token(name), {record.own(_token(name)): reply})
    return due


def check_stamps(record: Record, roots: Path | None) -> tuple[list[str], list[str]]:
    """What the timestamps prove, and what they leave unproved."""
    stamped = [name for name in (LOCK, RECEIPT) if record.has(_token(name))]
    proved = []
    for name in stamped if roots else ():
        with blaming(record.folder / record.own(_token(name))):
            when = attested_time(record.content(record.own(_token(name))), record.content(name), roots or Path())
        proved.append(f"An authority that you trust attests that {name} existed by {when:%Y-%m-%d %H:%M:%S} UTC.")

    events = [entry.name for entry in record.entries]
    order = "That the lock was written before the results"
    if LOCK not in stamped:
        return proved, [f"{order}: it has no outside timestamp."]
    if not roots:
        return proved, [f"{order}: it has a timestamp, so give the authority's root certificate with --roots."]
    if HELD_OUT in events[: events.index(_token(LOCK))]:
        return proved, [f"{order}: it was stamped only after the held-out items were opened."]
    return [*proved, "The journal opens the held-out items only after that timestamp of the lock."], []


def _token(name: str) -> str:
    return f"{name}.tsr"
