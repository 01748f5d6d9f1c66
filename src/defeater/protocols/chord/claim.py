"""What the record says of the dossier, and of whether it came first."""

import json
from typing import cast

from defeater.record.journal import RECORD
from defeater.record.lock import LOCK, aliases
from defeater.record.record import Record
from defeater.rules.gates.evidence import Claim
from defeater.study.base import PRIVATE_FILE
from defeater.study.chord import ChordStudy


def model_names(study: ChordStudy) -> list[str]:
    """Of the further models, giving away no path."""
    sources = [other.model.source for other in study.family.models]
    return [aliases(sources).get(source, source) for source in sources]


def claim(record: Record) -> Claim:
    study, amendment = cast(ChordStudy, record.study), record.lock.amendment
    reused = "its plan was fixed after these held-out items had been measured"
    return Claim(
        study.dossier.name,
        [study.dossier.task],
        [reused] if amendment and amendment.reused_items else [],
        _came_first(record),
        model_names(study),
    )


def _came_first(record: Record) -> bool:
    """False if any amendment changed the dossier once latents had been selected under an earlier lock."""
    generation, looked, dossier = 0, False, None
    for entry in record.journal.entries:
        looked |= entry.name == "units"
        if entry.event == "freeze":
            generation += 1
            name = LOCK if generation == record.generation else f"{RECORD}/{generation}/{LOCK}"
            lock = json.loads(record.content(name))
            # The grounds explain the thresholds, which an amendment may revise.
            before, dossier = dossier, lock["study"].get("dossier", {}) | {"grounds": ""}
            if looked and (dossier != before or any(c.startswith(PRIVATE_FILE) for c in lock["amendment"]["changes"])):
                return False
    return True
