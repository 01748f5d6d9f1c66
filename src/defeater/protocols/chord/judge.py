"""From a chord study's record to its verdict, and to a table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TextIO

import numpy as np

from defeater.errors import ChangedError, InputError
from defeater.protocols.chord.arms import node_arm
from defeater.protocols.chord.evidence import Measured, climb, evidence
from defeater.protocols.chord.stored import Stored
from defeater.protocols.steering.choices import Halt, rise
from defeater.protocols.table import write_rows
from defeater.record.journal import RESTORE
from defeater.record.measurement import proofs
from defeater.record.record import Record
from defeater.rules.gates import judge as gates
from defeater.rules.gates.wording import WITHHELD, with_term
from defeater.rules.verdict import Outcome, Verdict
from defeater.study.chord.items import irrelevant
from defeater.study.item import Item

_COLUMNS = "grain", "arm", "role", "item", "seed", "effect", "collateral", "value", "group", "level"


def judge(record: Record) -> Verdict:
    stored = Stored(record)
    if not stored.does_task():
        return gates.judge(evidence(stored))
    try:
        stored.check_load()
        chosen = stored.choices()
    except Halt as halt:
        withheld = gates.judge(evidence(stored, not_run=halt.verdict.reason))
        criteria = withheld.criteria + halt.verdict.criteria
        return replace(withheld, outcome=halt.verdict.outcome, failed=halt.verdict.failed, criteria=criteria)
    if record.has("seal") and chosen != record.sealed().choices:
        raise ChangedError("its seal is not the one that the protocol gives", RESTORE, record.folder)

    found, _ = climb(stored)
    verdict = gates.judge(found)
    if record.has("term"):
        verdict = with_term(verdict, record.read("term")["term"])
    if record.lock.exploratory and verdict.outcome is Outcome.PASS:
        reason = "Mapping withheld: every gate is met, but not by a plan that was fixed in advance."
        verdict = replace(verdict, reason=reason, details=verdict.details | {"decision": WITHHELD, "sentence": None})
    searches = [
        {"grain": grain.kind, **candidate.selected.model_dump(mode="json")}
        for grain, candidate in zip(stored.study.grains, stored.discovery.candidates, strict=True)
        if candidate
    ]
    details = {
        "unexplained": record.read("load")["unexplained"],
        "searches": searches,
        "engine": max(proofs(record), key=lambda proof: (proof["path"] == "plain", proof["difference"] or 0)),
    }
    return replace(verdict, details=verdict.details | details)


def export(record: Record, stream: TextIO) -> None:
    if not record.has("seal"):
        fix = "See why: defeater verify"
        raise InputError("the study stopped before any held-out item was measured", fix, record.folder)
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
