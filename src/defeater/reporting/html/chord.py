"""What a chord study's record shows beyond its verdict: the steering arms of the grain that decided it."""

from typing import Any

from defeater.protocols.chord.evidence import evidence
from defeater.protocols.chord.stored import Stored
from defeater.record.record import Record
from defeater.reporting.html.arms import compared
from defeater.rules.verdict import Verdict


def view(record: Record, verdict: Verdict) -> dict[str, Any]:
    details = verdict.details
    if "doses" not in details:
        return {}
    number = [(grain["grain"], grain["unit"]) for grain in details["grains"]].index((details["grain"], details["unit"]))
    edits = evidence(Stored(record), [number]).attempts[number].intervention
    assert edits and edits.steering and edits.doses
    return {"arms": compared(edits.steering), "sealed": edits.doses.sealed}
