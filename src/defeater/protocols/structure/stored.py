"""A structure study's record, read as scores and relations. No model is needed."""

from collections.abc import Sequence

import numpy as np

from defeater.errors import ChangedError
from defeater.protocols.structure import plan
from defeater.record.journal import RESTORE
from defeater.record.record import Record
from defeater.rules import structure
from defeater.study.chord.items import figures
from defeater.study.item import Item
from defeater.study.structure import StructureStudy


class Stored:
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
