"""A steering study's calibration phase, and what it foretells of the run. It never seals, so nothing held out opens."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np

from defeater.backends.interface import UNSTEERED
from defeater.protocols.common import design
from defeater.protocols.common.choices import not_finite, rise
from defeater.protocols.running.session import Session
from defeater.protocols.steering.conduct import Run, calibrate
from defeater.protocols.steering.stored import Stored
from defeater.rules import strict
from defeater.rules.bounds import mean_bound, unit_table
from defeater.rules.effects import Effects, MeasuredArm
from defeater.rules.sizing import Design, forecast
from defeater.rules.steering import admissible, non_finite
from defeater.rules.verdict import Halt, Result
from defeater.study.base import HELD_OUT
from defeater.study.item import Item

# Cells of controls to time: enough to fill a batch, which is what sets the run's speed and its memory.
_TIMED_CELLS = {"language": 2048, "diffusion": 64}
_OWN_ARMS = 6  # unsteered, feature, planted, reverse, zero, positive


def rehearse(session: Session, items: dict[str, list[Item]], effect: float | None, began: float) -> dict[str, Any]:
    """`effect` is the true effect to plan for, and `began` the clock's reading when the model began to load."""
    stored, report = Stored(session.record), dict[str, Any](doses=[], dose=None, halt=None)
    try:
        run = calibrate(session)
        prepared = time.monotonic() - began
        report["doses"] = _dose_curve(stored)
        chosen = stored.choices()
        probe, seconds_a_cell = _probe(run, chosen)
    except Halt as halt:
        return report | {"halt": halt.verdict.reason}

    from defeater.backends.runtime.memory import peak_bytes

    study = run.study
    cells = len(items[HELD_OUT]) * len(study.steer.seeds or ()) * (_OWN_ARMS + (study.controls.count or 0))
    cost = {"cells": cells, "seconds": prepared + cells * seconds_a_cell, "peak_bytes": peak_bytes()}
    return report | {"dose": chosen["dose"], "latents": chosen["latents"]} | _power(run, probe, items, effect) | cost


def _dose_curve(stored: Stored) -> list[dict[str, Any]]:
    effects, collateral = stored.dose_curve()
    return [
        {
            "dose": dose,
            "effect": asdict(mean_bound(effects[dose])),
            "collateral": asdict(mean_bound(collateral[dose])),
            "admissible": admissible(collateral[dose], stored.study.rule),
        }
        for dose in effects
    ]


def _probe(run: Run, chosen: dict[str, Any]) -> tuple[Effects, float]:
    """The arms that calibration lacks, on its items, and the seconds that a cell of them took."""
    steer, items, dose = run.study.steer, run.session.record.items("calibration"), chosen["dose"]
    seeds = steer.seeds or ()
    controls = run.controls(chosen)[: max(1, _TIMED_CELLS[run.study.model.kind] // (len(items) * len(seeds)))]
    arms = [UNSTEERED, run.unit.arm("reverse", steer, dose, strength=-1.0), *controls]
    start = time.monotonic()
    measured = run.session.measure("pilot", items, arms, run.readouts(damage=False), seeds)
    seconds_a_cell = (time.monotonic() - start) / (len(arms) * len(items) * len(seeds))

    effect, collateral = (by_dose[dose] for by_dose in run.stored.dose_curve())
    probe = Effects(
        [
            MeasuredArm("feature", "feature", effect, collateral),
            MeasuredArm("reverse", "reverse", rise(measured, "score", "reverse", items)),
            *(MeasuredArm(arm.name, "control", rise(measured, "score", arm.name, items)) for arm in controls),
        ]
    )
    if fault := non_finite(probe):
        raise not_finite(fault)
    return probe, seconds_a_cell


def _power(run: Run, probe: Effects, items: dict[str, list[Item]], declared: float | None) -> dict[str, Any]:
    """By the strict rule's bounds, whichever rule the study names: the classic rule has none to size by."""
    rule, steer, criteria = run.study.rule, run.study.steer, strict.Criteria(probe, run.study.rule)
    assert probe.feature.collateral
    effect, collateral = unit_table(probe.feature.effect), unit_table(probe.feature.collateral)
    direction, seen = strict.REVERSE_SHARE * effect - unit_table(probe.arms[1].effect), float(effect.mean())
    assumed = seen if declared is None else declared
    planned = Design(len(design.units(items[HELD_OUT])), effect.shape[1])
    judging = (
        design.reference_halves(items["reference"], rule.name)[1] if design.on_reference(steer) else items[HELD_OUT]
    )

    # The opposite push is taken to keep its share of the effect. One that raises the score can never be sized away.
    lead = float(direction.mean()) * (assumed / seen if seen > 0 else 1)
    lead = min(lead, 0.0) if criteria.direction().result is Result.REFUTED else lead
    forecasts = [
        forecast("S1", effect, assumed - rule.min_effect, planned),
        forecast("S3", direction, lead, planned),
        forecast(
            "S4",
            collateral,
            rule.max_collateral - float(np.mean(collateral)),
            Design(len(design.units(judging)), collateral.shape[1]),
        ),
    ]
    scored = forecasts[:2] if design.on_reference(steer) else forecasts

    def most(key: str, among: list[dict[str, Any]]) -> int | None:
        sizes = [one[key] for one in among]
        return None if None in sizes else max(sizes)

    return {
        "effect": assumed,
        "effect_declared": declared is not None,
        "criteria": [{"name": strict.NAMES[one["id"]]} | one for one in forecasts],
        "power": math.prod(one["power"] for one in forecasts),
        "items_needed": most("units_needed", scored),
        "seeds_needed": most("seeds_needed", scored),
        # Half of them serve calibration.
        "reference_items_needed": 2 * n if design.on_reference(steer) and (n := forecasts[2]["units_needed"]) else None,
        "controls_tried": len(probe.controls),
        "controls_as_good": criteria.rivals("feature"),
    }
