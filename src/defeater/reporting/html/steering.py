"""What a steering study's record shows beyond its verdict, as far as the run got."""

from dataclasses import asdict
from typing import Any

import numpy as np

from defeater.protocols.steering import design
from defeater.protocols.steering.stored import Stored
from defeater.record.measurement import Measurement, is_measured, read_measurement
from defeater.record.record import Record
from defeater.reporting.html.pictures import embedded
from defeater.reporting.html.scale import thinned
from defeater.rules.bounds import mean_bound
from defeater.rules.effects import Cells, Effects
from defeater.rules.steering import admissible
from defeater.rules.verdict import Verdict
from defeater.study.item import Item

_SHOWN_ITEMS = 6
_EXTREMES = 3  # items listed from each end


@np.errstate(over="ignore", invalid="ignore")
def view(record: Record, verdict: Verdict) -> dict[str, Any]:
    stored = Stored(record)
    shown: dict[str, Any] = {name: record.read(name) for name in ("load", "saes") if record.has(name)}
    if record.has("unit"):
        unit = record.read("unit")
        shown["unit"] = {key: unit.get(key) for key in ("latents", "candidates", "searched")}
    if is_measured(record, "calibration-collateral" if design.on_reference(stored.study.steer) else "calibration"):
        shown["doses"] = _doses(stored)
    if record.has("seal"):
        blocks, items = stored.blocks(), record.held_out(record.sealed())
        shown["examples"] = _examples(stored, blocks, items)
        if means := verdict.details.get("arm_effects"):  # absent if a value is not finite
            effects = stored.effects(blocks)
            shown |= _arms(stored, effects, means) | _by_item(effects.feature.effect, items)
    return shown


def _estimate(stored: Stored, cells: Cells) -> dict[str, float]:
    """As the study's rule sees it: the classic one has plain means and no bounds."""
    return asdict(mean_bound(cells)) if stored.study.rule.name == "strict" else {"mean": float(cells.values.mean())}


def _doses(stored: Stored) -> list[dict[str, Any]]:
    effects, collateral = stored.dose_curve()
    return [
        {
            "dose": dose,
            "effect": _estimate(stored, effects[dose]),
            "collateral": _estimate(stored, collateral[dose]),
            "usable": admissible(collateral[dose], stored.study.rule),
        }
        for dose in effects
    ]


def _arms(stored: Stored, effects: Effects, means: dict[str, float]) -> dict[str, Any]:
    ranked = sorted(effects.controls, key=lambda arm: means[arm.name])
    return {
        "arms": {arm.role: _estimate(stored, arm.effect) for arm in effects.arms if arm.role != "control"},
        "controls": thinned([{"name": arm.name, "mean": means[arm.name]} for arm in ranked]),
        "controls_measured": len(ranked),
    }


def _by_item(effect: Cells, items: list[Item]) -> dict[str, Any]:
    means = effect.values.mean(axis=1)
    ranked = [
        {"rank": rank, "id": items[n].id, "prompt": items[n].prompt, "mean": means[n]}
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
