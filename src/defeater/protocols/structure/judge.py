"""From a structure study's record to its verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TextIO

import numpy as np

from defeater.errors import ChangedError, InputError
from defeater.protocols.steering.choices import Halt
from defeater.protocols.structure import plan
from defeater.protocols.table import write_rows
from defeater.record.journal import RESTORE
from defeater.record.record import Record
from defeater.rules import structure
from defeater.rules.gates.trial import non_finite
from defeater.rules.verdict import Outcome, Verdict
from defeater.study.chord.items import figures
from defeater.study.item import Item
from defeater.study.structure import StructureStudy


class _Stored:
    def __init__(self, record: Record) -> None:
        assert isinstance(record.study, StructureStudy)
        self.study, self.readers = record.study, plan.readers(record, record.study)
        sealed = record.sealed().choices["thresholds"]
        if not np.allclose(sealed, [reader.threshold for reader in self.readers], rtol=1e-9):
            raise ChangedError("its seal is not the one that the protocol gives", RESTORE, record.folder)
        self.discovery, self.test = record.items("discovery"), record.held_out(record.sealed())
        self.seen, self.unseen = plan.activations(record, "discovery"), plan.activations(record, "held-out")
        self.switched = [plan.activations(record, f"switched{n}")["second"] for n in range(len(self.study.relations))]

    def scores(self) -> list[np.ndarray]:
        return [self.unseen[f"profile{n}"][0] @ reader.direction for n, reader in enumerate(self.readers)]

    def relation(self, number: int) -> structure.Relation:
        declared = self.study.relations[number]
        ends = self.study.ends(declared)
        first, second = (self.readers[end] for end in ends)

        def observed(items: Sequence[Item], read: dict[str, np.ndarray]) -> structure.Observed:
            a, b = (read[f"profile{end}"][0] for end in ends)
            nuisances = [[len(item.prompt) for item in items], *(np.linalg.norm(x, axis=1) for x in (a, b))]
            nuisances += [figures(items, column) for column in self.study.items.nuisances]
            if declared.kind == "transition":
                nuisances.append(second.state(read[f"previous{number}"][0]))
            cells = plan.cells(self.study, items)
            return structure.Observed(first.state(a), second.state(b), cells, np.column_stack(nuisances))

        off, on = second.state(self.switched[number]).astype(np.float64)
        splits = observed(self.discovery, self.seen), observed(self.test, self.unseen)
        return structure.Relation(
            declared.name, -1 if declared.kind == "exclusion" else 1, *splits, first.cosine(second), on - off
        )


def judge(record: Record) -> Verdict:
    try:
        stored = _Stored(record)
    except Halt as halt:
        return replace(halt.verdict, details=structure.IDENTITY)
    # Before any threshold, which would turn a NaN into a state.
    if fault := non_finite({"unedited": stored.unseen, "switched": stored.switched}, "the held-out items"):
        return Verdict(Outcome.INVALID, fault, details=structure.IDENTITY)
    study = stored.study
    profiles = [
        structure.Profile(profile.name, score, figures(stored.test, profile.column))
        for profile, score in zip(study.profiles, stored.scores(), strict=True)
    ]
    relations = [stored.relation(number) for number in range(len(study.relations))]
    groups = [item.group for item in stored.test]
    verdict = structure.judge(structure.Structure(profiles, relations, groups, study.thresholds, study.seed))
    units = [
        {"name": profile.name, "site": reader.site, "latents": record.read(f"unit{n}")["latents"]}
        for n, (profile, reader) in enumerate(zip(study.profiles, stored.readers, strict=True))
    ]
    return replace(verdict, details=verdict.details | {"profiles": units})


def export(record: Record, stream: TextIO) -> None:
    """A row for each item and profile as it is, then for each relation's second profile with the first switched."""
    if not record.has("seal"):
        cause = "the study stopped before any held-out item was measured"
        raise InputError(cause, "See why: defeater verify", record.folder)
    stored = _Stored(record)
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
