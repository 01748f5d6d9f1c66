"""Measurements built by hand, for the tests of the steering rules."""

import numpy as np

from defeater.rules.effects import Cells, Effects, MeasuredArm


def cells(values, items=60, seeds=5, **labels):
    values = np.array(values, dtype=float)
    values = np.full((items, seeds), values) if values.ndim == 0 else values.reshape(len(values), -1)
    return Cells(values, [f"item {n}" for n in range(len(values))], list(range(values.shape[1])), **labels)


def effects(feature=4.0, controls=(0.0,) * 99, collateral=1.0, items=60, seeds=5, planned=None, labels=None, **others):
    """A claim that passes. Each argument is a constant or an array `[item, seed]`; None leaves that arm out."""

    def made(values):
        return None if values is None else cells(values, items, seeds, **(labels or {}))

    others = {"reverse": -np.asarray(feature), "planted": 0.0, "zero": 0.0, "positive": 4.0} | others
    arms = [MeasuredArm("feature", "feature", made(feature), made(collateral))]
    arms += [
        MeasuredArm(role, role, made(values), made(collateral) if role == "planted" else None)
        for role, values in others.items()
        if values is not None
    ]
    arms += [MeasuredArm(f"control {n}", "control", made(values)) for n, values in enumerate(controls)]
    return Effects(arms, planned)


def finding(verdict, id):
    return next(finding for finding in verdict.criteria if finding.id == id)
