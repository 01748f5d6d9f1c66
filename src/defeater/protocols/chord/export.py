"""A chord study's held-out measurements, as a table."""

from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from defeater.protocols.chord.arms import node_arm
from defeater.protocols.chord.evidence import Measured, climb
from defeater.protocols.chord.stored import Stored
from defeater.protocols.common.choices import rise
from defeater.record.record import Record
from defeater.study.chord.items import irrelevant
from defeater.study.item import Item
from defeater.study.spreadsheets import write_rows

_COLUMNS = "grain", "arm", "role", "item", "seed", "effect", "collateral", "value", "group", "level"


def export(record: Record, stream: TextIO) -> None:
    stored, plans = Stored(record), record.sealed().choices["grains"]
    grains = [Measured(stored, number, plans[number]) for number in climb(stored)[1]]
    write_rows(_COLUMNS, (row for grain in grains for row in _rows(grain)), stream)


def _rows(grain: Measured) -> Iterator[list[Any]]:
    def rows(arm: str, column: str, values: np.ndarray, items: Sequence[Item]) -> Iterator[list[Any]]:
        role = arm.partition("-")[0].partition("@")[0]
        for item, value in zip(items, values.tolist(), strict=True):
            cells = [value if name == column else None for name in ("effect", "collateral", "value")]
            yield [grain.number + 1, arm, role, item.id, 0, *cells, item.group, item.columns.get("level")]

    yield from rows("unsteered", "value", grain.steered[0].of("score", "unsteered")[:, 0], grain.items)
    for name, values in grain.indicators.items():
        yield from rows(f"indicator-{name}", "value", values, grain.items)
    for repeat in grain.candidate.repeats:
        for name in (node_arm(repeat.member, node) for node, found in enumerate(repeat.nodes) if found):
            yield from rows(f"score-{name}", "value", grain.scores[name], grain.items)
    yield from rows("score-irrelevant", "value", grain.scores["irrelevant"], list(irrelevant(grain.items).values()))
    for measured in (*grain.steered, grain.graded):
        for arm in measured.arms[1:]:
            yield from rows(arm, "effect", grain.effect(measured, arm), grain.items)
    for arm in grain.harmed.arms[1:]:
        yield from rows(arm, "collateral", rise(grain.harmed, "damage", arm, grain.neutral).values[:, 0], grain.neutral)
