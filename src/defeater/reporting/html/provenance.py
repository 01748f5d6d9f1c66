"""What a page says of its record: the lock, the order of events and the hashes."""

import json
from typing import Any

from defeater.record.journal import RECORD
from defeater.record.lock import LOCK
from defeater.record.measurement import proofs
from defeater.record.record import ITEMS, RECEIPT, Record


def provenance(record: Record) -> dict[str, Any]:
    manifest, receipt = record.journal.manifest(), json.loads(record.content(RECEIPT))
    splits = json.loads(record.content(record.own(ITEMS)))
    return {
        # As written, where a path outside the study has an alias; `record.lock` puts the paths back.
        "lock": json.loads(record.content(LOCK)),
        "hashes": {"lock": manifest[LOCK], "receipt": manifest[RECEIPT], "journal": receipt["journal"]},
        "sizes": {split: len(items) for split, items in splits.items()},
        "events": [
            {"event": entry.event, "name": entry.name, "time": entry.time.replace("T", " ").removesuffix("+00:00")}
            for entry in record.entries
            if entry.event not in ("step", "bundle")
        ],
        "earlier": [_earlier(record, generation) for generation in range(1, record.generation)],
        "conditions": record.read("conditions") if record.has("conditions") else {},
        "proofs": proofs(record),
    }


def _earlier(record: Record, generation: int) -> dict[str, Any]:
    """A lock that was amended, and how its run ended. An amendment must not hide an earlier FAIL."""
    manifest = record.journal.manifest()
    lock, receipt = (f"{RECORD}/{generation}/{name}" for name in (LOCK, RECEIPT))
    return {
        "hash": manifest[lock],
        "amendment": json.loads(record.content(lock))["amendment"],
        "outcome": json.loads(record.content(receipt))["verdict"]["outcome"] if receipt in manifest else None,
    }
