"""A steering claim's held-out measurements as CSV: one row for each arm, item and seed."""

from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from defeater.rules.effects import Cells, Effects, MeasuredArm
from defeater.study.rule import Rule
from defeater.study.spreadsheets import write_rows

REQUIRED = "arm", "role", "item", "seed", "effect", "collateral"
THRESHOLDS = "min_effect", "max_collateral", "min_seed_effect", "tolerance"
COUNTS = "rule_seed", "planned_controls"
COLUMNS = (*REQUIRED, "group", "stratum", "rule", *THRESHOLDS, *COUNTS)


def write_effects(effects: Effects, stream: TextIO, rule: Rule) -> None:
    write_rows(COLUMNS, effect_rows(effects, rule), stream)


def effect_rows(effects: Effects, rule: Rule) -> Iterator[list[Any]]:
    """The feature's rows also carry the rule, so that the table alone gives the run's verdict."""
    usual = Rule(min_effect=rule.min_effect, max_collateral=rule.max_collateral)
    settings = [
        rule.name,
        rule.min_effect,
        rule.max_collateral,
        # Left empty, these follow a minimum effect that is given later.
        None if rule.seed_minimum == usual.seed_minimum else rule.seed_minimum,
        None if rule.zero_tolerance == usual.zero_tolerance else rule.zero_tolerance,
        rule.seed,
        effects.planned_controls,
    ]
    return (
        [arm.name, arm.role, *row, *(settings if arm.role == "feature" else [None] * len(settings))]
        for arm in effects.arms
        for row in _rows(arm)
    )


def _rows(arm: MeasuredArm) -> Iterator[list[Any]]:
    def layout(cells: Cells) -> list[list[Any]]:
        none = [None] * len(cells.items)
        return [list(part) for part in (cells.items, cells.seeds, cells.groups or none, cells.strata or none)]

    def rows(effect: Cells | None, collateral: Cells | None, like: Cells) -> Iterator[list[Any]]:
        items, seeds, groups, strata = layout(like)
        for at, column in np.ndindex(len(items), len(seeds)):
            values = [float(cells.values[at, column]) if cells else None for cells in (effect, collateral)]
            yield [items[at], seeds[column], *values, groups[at], strata[at]]

    if arm.collateral and layout(arm.collateral) != layout(arm.effect):
        yield from rows(arm.effect, None, arm.effect)
        yield from rows(None, arm.collateral, arm.collateral)
    else:
        yield from rows(arm.effect, arm.collateral, arm.effect)
