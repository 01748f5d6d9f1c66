"""A finished study as one page that can be shared."""

from os import PathLike
from pathlib import Path
from typing import Any

from defeater.errors import DefeaterError
from defeater.record.changes import refuse_altered
from defeater.record.files import write
from defeater.record.record import EXPLORATORY, Record, is_frozen
from defeater.reporting.html.page import Report, render
from defeater.workflows.verify import derived, finished_record

REPORT = "report.html"


def report(folder: str | PathLike[str]) -> Report:
    """Write `report.html` from an intact record. The result has its `path` and `html`, and shows in a notebook."""
    record = finished_record(Path(folder))
    runs = [_exploratory(place) for place in sorted((record.folder / EXPLORATORY).glob("*")) if is_frozen(place)]
    html = render(record, derived(record), sorted(runs, key=lambda run: run["time"]))
    write(path := record.folder / REPORT, html.encode())
    return Report(path, html)


def _exploratory(place: Path) -> dict[str, Any]:
    """A run that is unfinished or damaged is still listed, since it was still tried."""
    try:
        record = Record(place)
        refuse_altered(record)
        run = {"time": record.entries[0].time, "settings": record.lock.exploratory}
        if not record.finished:
            return run | {"reason": "This run was not finished."}
        verdict = derived(record)
        return run | {"outcome": verdict.outcome, "reason": verdict.reason}
    except DefeaterError:
        return {"time": "", "reason": f"The record in {EXPLORATORY}/{place.name} does not verify."}
