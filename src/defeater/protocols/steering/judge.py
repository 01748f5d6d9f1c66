"""From a steering study's record to its verdict."""

from dataclasses import replace
from typing import Any

from defeater.errors import ChangedError
from defeater.protocols.steering.stored import Stored
from defeater.record.journal import RESTORE
from defeater.record.measurement import Measurement, is_measured, read_measurement, weakest_proof
from defeater.record.record import Record
from defeater.rules import steering
from defeater.rules.verdict import Verdict
from defeater.study.item import Item

_NOTABLE_ROUNDING = 0.05
_SHOWN_ITEMS = 3


def judge(record: Record) -> Verdict:
    stored = Stored(record)
    if halted := stored.halted():
        return halted
    seal = record.sealed()
    study, chosen, blocks, items = stored.study, seal.choices, stored.blocks(), record.held_out(seal)
    effects = stored.effects(blocks)
    whole = len(effects.controls) == study.controls.count or steering.is_settled(effects, study.rule)
    ids = [item.id for item in items]
    if not (whole and all(block.items == ids for block in blocks)):
        raise ChangedError("its arms or its items are not those that the protocol gives", RESTORE, record.folder)

    verdict, unit = steering.judge(effects, study.rule), record.read("unit")
    notes = list(verdict.notes)
    if (lost := stored.rounding()[chosen["dose"]]) > _NOTABLE_ROUNDING:
        notes.append(f"Rounding to the model's dtype puts {lost:.0%} of the edit astray at this dose.")
    if len(blocks[0].seeds) == 1 and study.rule.name == "classic":
        stand_in = "the items' strata" if effects.feature.effect.strata else "all the items, as one stratum,"
        notes.append(f"The score has one seed, so {stand_in} stand in for seeds in P4.")
    details = {
        "feature": {
            "label": study.feature.label,
            "site": chosen["site"],
            "latents": chosen["latents"],
            "top_tokens": unit["candidates"][0]["tokens"] if "candidates" in unit else [],
        },
        "dose": chosen["dose"],
        "engine": weakest_proof(record),
        "continuations": _continuations(record, blocks[0], items) if study.model.kind == "language" else [],
    }
    return replace(verdict, notes=notes, details=verdict.details | details)


def _continuations(record: Record, scored: Measurement, items: list[Item]) -> list[dict[str, Any]]:
    """The first items at the first seed, whatever they show."""
    shown = read_measurement(record, "continuations") if is_measured(record, "continuations") else scored
    plain, steered = shown.of("exhibit", "unsteered"), shown.of("exhibit", "feature")
    first = items[:_SHOWN_ITEMS]
    return [{"prompt": item.prompt, "unsteered": plain[n, 0], "steered": steered[n, 0]} for n, item in enumerate(first)]
