"""Check every hash, and derive the verdict again from the stored measurements."""

import json
import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from defeater.errors import ChangedError, InputError, blaming
from defeater.protocols.kinds import judge
from defeater.protocols.recheck import recheck
from defeater.protocols.running.bench import Bench, Equipment, Scorer
from defeater.record.changes import refuse_changed
from defeater.record.journal import RESTORE
from defeater.record.lock import LOCK, leaves_folder
from defeater.record.record import RECEIPT, Record
from defeater.record.stamps import check_stamps
from defeater.rules.verdict import Verdict
from defeater.workflows.scorer import checked_scorer


@dataclass(frozen=True)
class Verification:
    verdict: Verdict | None  # None while the run is unfinished
    lock: str  # SHA-256
    checked: list[str]
    not_checked: list[str]


def verify(
    folder: str | PathLike[str],
    *,
    roots: str | PathLike[str] | None = None,
    recompute: bool = False,
    scorer: Scorer | None = None,
    device: str | None = None,
) -> Verification:
    """Raises `ChangedError` if anything differs. Needs no network and no torch, unless asked to `recompute`.

    `roots` is a PEM file of the timestamp authorities that the verifier trusts.
    """
    refuse_changed(record := Record(Path(folder)))
    lock, files = record.lock, record.journal.manifest()
    present = len(files.keys() - record.withheld)
    checked = [
        f"The journal's {len(record.journal.entries)} entries chain, and its {present} files match their hashes."
    ]
    not_checked = [f"What this bundle withholds: {', '.join(record.withheld)}."] * bool(record.withheld)
    for field in lock.pins:
        if _check_weights(record, field):
            checked.append(f"The {field} files match the lock.")
        else:
            not_checked.append(f"The {field} files are not on this machine.")

    verdict = derived(record) if record.finished else None
    if verdict:
        checked.append("The stored measurements give the verdict in the receipt.")
    if verdict and recompute:
        equipment = Equipment(device, scorer=checked_scorer(record, scorer))
        checked.append(recheck(record, Bench.pinned(record.study, record.base, lock.pins, equipment)))
    else:
        not_checked.append("That the model gives the stored measurements; --recompute measures a sample again.")
    proved, unproved = check_stamps(record, Path(roots) if roots else None)
    beyond = "That the author made no other attempt, here or elsewhere. No record can show that."
    return Verification(verdict, files[LOCK], checked + proved, [*not_checked, *unproved, beyond])


def finished_record(folder: Path) -> Record:
    """An intact record that has a verdict."""
    refuse_changed(record := Record(folder))
    if not record.finished:
        raise InputError("the run is not finished", f"Finish it first: defeater run {folder}", folder)
    return record


def _check_weights(record: Record, field: str) -> bool:
    """False if they are absent and may be, as hub files and those outside the study's folder may."""
    pin = record.lock.pins[field]
    folder = pin.nearby(record.base)
    if folder is None and (pin.commit or leaves_folder(pin.source) or f"{field}.source" in record.withheld):
        return False
    with blaming(field=f"{field}.source"):
        return pin.refuse_changed(folder or pin.fetch(record.base), partial=bool(pin.commit))


def derived(record: Record) -> Verdict:
    """The verdict that the measurements give, which must be the one in the receipt."""
    try:
        verdict, receipt = judge(record), json.loads(record.content(RECEIPT))
        # A timestamp of the receipt covers the measurements only through the journal's head.
        heads = record.journal.manifest()[LOCK], record.entry("receipt").previous
        same = (receipt["lock"], receipt["journal"]) == heads and _agree(verdict.as_json(), receipt["verdict"])
    except (KeyError, IndexError, TypeError) as error:
        raise ChangedError(f"its steps are not those of a run ({error!r})", RESTORE, record.folder) from error
    if not same:
        cause = f"it does not hold the verdict that the measurements give, which is {verdict.outcome}"
        raise ChangedError(cause, RESTORE, record.folder / RECEIPT)
    return verdict


def _agree(again: dict[str, Any], recorded: dict[str, Any]) -> bool:
    """Findings must agree. Wording may differ between releases, and last digits between machines."""

    def close(ours: float | None, theirs: float | None) -> bool:
        return (
            ours == theirs if ours is None or theirs is None else math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-9)
        )

    return (
        all(again[key] == recorded[key] for key in ("outcome", "failed", "preregistered"))
        and len(again["criteria"]) == len(recorded["criteria"])
        and all(
            (ours["id"], ours["result"]) == (theirs["id"], theirs["result"])
            and all(close(ours[key], theirs[key]) for key in ("value", "threshold", "lower", "upper"))
            for ours, theirs in zip(again["criteria"], recorded["criteria"], strict=True)
        )
    )
