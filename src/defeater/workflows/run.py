"""Run a frozen study, or go on with one that was stopped."""

from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from defeater.errors import blaming
from defeater.protocols.kinds import conduct, judge
from defeater.protocols.running.bench import Bench, Equipment, Scorer
from defeater.protocols.running.session import Session
from defeater.protocols.running.workers import Workers
from defeater.record.changes import refuse_changed
from defeater.record.record import Record
from defeater.rules.verdict import Verdict
from defeater.study.base import STUDY_FILE
from defeater.workflows.scorer import checked_scorer


def run(
    folder: str | PathLike[str],
    *,
    model: Any = None,
    scorer: Scorer | None = None,
    device: str | None = None,
    workers: str | None = None,
) -> Verdict:
    """Measure what is not yet on record, and judge it.

    `model` is the study's model, already loaded; its weights must be the pinned ones. `scorer` is the function that a
    `function` metric names, which is never imported on a study's say-so. `workers` is "gpus", a list such as
    "cuda:0,cuda:1", "ray", or a Ray cluster's address.
    """
    record = Record(Path(folder))
    with record.journal.writing():
        refuse_changed(record)
        equipment = Equipment(device, model, None if record.finished else checked_scorer(record, scorer))
        bench = Bench.pinned(record.study, record.base, record.lock.pins, equipment, to_open=not record.finished)
        return carry_out(record, bench, workers)


def carry_out(record: Record, bench: Bench, workers: str | None = None) -> Verdict:
    if record.finished:
        return judge(record)
    with blaming(record.base / STUDY_FILE), ExitStack() as closing:
        conduct(Session(record, bench, Workers(bench, workers, closing) if workers else None))
    verdict = judge(record)
    record.finish(verdict.as_json())
    return verdict
