"""Outside proof of order, which the user asks for."""

from os import PathLike
from pathlib import Path

from defeater.record.changes import refuse_changed
from defeater.record.lock import LOCK
from defeater.record.record import RECEIPT, Record
from defeater.record.stamps import request_stamp, token_name


def stamp(folder: str | PathLike[str], authority: str) -> list[str]:
    """Timestamp the lock, and the receipt once there is one, unless that is done. Returns those stamped now."""
    record = Record(Path(folder))
    with record.journal.writing():
        refuse_changed(record)
        due = [name for name in [LOCK, *[RECEIPT] * record.finished] if not record.has(token_name(name))]
        for name in due:
            reply = request_stamp(record.content(name), authority)
            record.journal.append("stamp", token_name(name), {record.own(token_name(name)): reply})
    return due
