"""What a steering study's record shows beyond its verdict, as far as the run got."""

from typing import Any

import numpy as np

from defeater.protocols.common import design
from defeater.protocols.steering.stored import Stored
from defeater.record.measurement import Measurement, is_measured, read_measurement
from defeater.record.record import Record
from defeater.reporting.html.arms import compared, estimate
from defeater.reporting.html.pictures import embedded
from defeater.reporting.html.scale import thinned
from defeater.rules.effects import Cells
from defeater.rules.steering import admissible
from defeater.rules.verdict import Verdict
from defeater.study.item import Item

_SHOWN_ITEMS = 6
_EXTREMES = 3  # items listed from each end


@np.errstate(over="ignore", invalid="ignore")
def view(record: Record, verdict: Verdict) -> dict[str, Any]:
    stored = Stored(record)
    strict = stored.study.rule.name == "strict"
    shown: dict[str, Any] = {"load": record.read("load")}
    if record.has("unit"):
        unit = record.read("unit")
        shown["unit"] = {key: unit.get(key) for key in ("latents", "candidates", "searched")}
    if is_measured(record, "calibration-collateral" if design.on_reference(stored.study.steer) else "calibration"):
        shown["doses"] = _doses(stored, strict)
    if record.has("seal"):
        blocks, items = stored.blocks(), record.held_out(record.sealed())
        shown["examples"] = _examples(stored, blocks, items)
        if "arm_effects" in verdict.details:  # absent if a value is not finite
            effects = stored.effects(blocks)
            shown |= {"arms": compared(effects, strict)} | _by_item(effects.feature.effect, items)
    return shown


def _doses(stored: Stored, strict: bool) -> list[dict[str, Any]]:
    effects, collateral = stored.dose_curve()
    return [
        {
            "dose": dose,
            "effect": estimate(effects[dose], strict),
            "collateral": estimate(collateral[dose], strict),
            "usable": admissible(collateral[dose], stored.study.rule),
        }
        for dose in effects
    ]


def _by_item(effect: Cells, items: list[Item]) -> dict[str, Any]:
    means = effect.values.mean(axis=1)
    ranked = [
        {"rank": rank, "prompt": items[n].prompt, "mean": means[n]}
        for rank, n in enumerate(np.argsort(-means, kind="stable").tolist(), 1)
    ]
    extremes = [row for row in ranked if not _EXTREMES < row["rank"] <= len(ranked) - _EXTREMES]
    return {"by_item": thinned(ranked), "extremes": extremes, "backfires": int(np.count_nonzero(means < 0))}


def _examples(stored: Stored, blocks: list[Measurement], items: list[Item]) -> list[dict[str, Any]]:
    """The first items at the first seed, whatever they show. Pictures also get the fake and the first control."""
    record, pictures = stored.record, stored.study.model.kind == "diffusion"
    kept = [read_measurement(record, "continuations")] if is_measured(record, "continuations") else blocks
    outputs = {arm: block.of("exhibit", arm) for block in kept if "exhibit" in block.values for arm in block.arms}
    scores = {arm: block.of("score", arm) for block in blocks for arm in block.arms}
    control = [arm for arm in outputs if arm.startswith("control")][:1]
    arms = ["unsteered", "feature", *(["planted", *control] if pictures else [])]

    def cell(arm: str, item: int) -> dict[str, Any]:
        output = outputs[arm][item, 0]
        shown = {"picture": embedded(record.content(output), output)} if pictures else {"text": output}
        return {"arm": arm.partition("-")[0], "score": scores[arm][item, 0]} | shown

    shown = enumerate(items[: min(_SHOWN_ITEMS, len(outputs["feature"]))])
    return [{"prompt": item.prompt, "cells": [cell(arm, n) for arm in arms]} for n, item in shown]
