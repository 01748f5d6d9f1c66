"""A structure study's held-out measurements, as a table."""

from typing import TextIO

from defeater.protocols.structure import plan
from defeater.protocols.structure.stored import Stored
from defeater.record.record import Record
from defeater.study.spreadsheets import write_rows


def export(record: Record, stream: TextIO) -> None:
    """A row for each item and profile as it is, then for each relation's second profile with the first switched."""
    stored = Stored(record)
    study = stored.study
    readings = [("unsteered", n, scores) for n, scores in enumerate(stored.scores())]
    for relation, switched in zip(study.relations, stored.switched, strict=True):
        second = study.ends(relation)[1]
        off, on = switched @ stored.readers[second].direction
        readings += [(f"{relation.first} off", second, off), (f"{relation.first} on", second, on)]
    labels = plan.cells(study, stored.test)
    rows = (
        [arm, item.id, item.group, cell, study.profiles[n].name, score, stored.readers[n].threshold]
        for arm, n, scores in readings
        for item, cell, score in zip(stored.test, labels, scores.tolist(), strict=True)
    )
    write_rows(("arm", "item", "group", "labels", "profile", "score", "threshold"), rows, stream)
