"""Reading a table of measurements, be it an export or one that was made elsewhere."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np

from defeater.errors import InputError, blaming, nearest
from defeater.protocols.common.rows import COUNTS, REQUIRED, THRESHOLDS
from defeater.rules.effects import Cells, Effects, MeasuredArm, Role
from defeater.study.spreadsheets import unescaped
from defeater.study.tables import Row, Table, read_table

_MEASURES = "effect", "collateral"
_ROLES: tuple[Role, ...] = get_args(Role)


@dataclass
class _Arm:
    """An arm as its rows come in."""

    name: str
    role: Role
    filled: set[int] = field(default_factory=set)  # how many of the two measures its rows hold
    values: dict[str, dict[tuple[str, int], float]] = field(default_factory=lambda: {name: {} for name in _MEASURES})


def _numbers(table: Table, column: str) -> list[Any]:
    for row in table.rows:
        cell = unescaped(row.cells.get(column, ""))
        row.cells[column] = "" if cell == "NA" else cell  # R's empty cell
    return table.whole_numbers(column) if column in ("seed", *COUNTS) else table.numbers(column)


class _Reader:
    def __init__(self, path: Path) -> None:
        table = read_table(path, REQUIRED)
        if len({row.cells.get("claim") for row in table.rows}) > 1:
            raise InputError(
                "it holds several claims", "Keep the rows of one, or judge an audit with `defeater verify`."
            )
        numeric = [name for name in ("seed", *_MEASURES, *THRESHOLDS, *COUNTS) if name in table.columns]
        self.arms: dict[str, _Arm] = {}
        self.labels: dict[tuple[str, str, str], str] = {}  # by measure, column and item
        self.settings: dict[str, Any] = {}
        for row, *cells in zip(table.rows, *(_numbers(table, name) for name in numeric), strict=True):
            numbers = {name: value for name, value in zip(numeric, cells, strict=True) if value is not None}
            seed, values = numbers.pop("seed", 0), {name: numbers.pop(name) for name in _MEASURES if name in numbers}
            rule = row.cells.get("rule", "").strip().lower()
            with blaming(field=f"line {row.line}"):
                self._take_values(row, seed, values)
                self._take_settings(numbers | ({"rule": rule} if rule else {}))

    def _arm(self, row: Row) -> _Arm:
        name, written = unescaped(row.cells["arm"]), row.cells["role"].strip().lower()
        role = next((role for role in _ROLES if role == written), None)
        if role is None:
            raise InputError(f"{written[:40]!r} is not a role", f"{nearest(written, _ROLES)}Use {', '.join(_ROLES)}.")
        if name not in self.arms:
            self.arms[name] = _Arm(name, role)
        if (arm := self.arms[name]).role != role:
            raise InputError(f"the arm {name!r} is both {arm.role} and {role}", "Give each arm its own name.")
        return arm

    def _take_values(self, row: Row, seed: int, values: dict[str, float]) -> None:
        arm, item = self._arm(row), unescaped(row.cells["item"])
        if not (arm.name and item and values):
            raise InputError("the arm, the item or both values are missing", "Fill them in; no row is dropped.")
        arm.filled.add(len(values))
        if len(arm.filled) > 1:
            cause = f"some rows of arm {arm.name!r} have both an effect and a collateral, and others lack one"
            raise InputError(cause, "Fill in the missing values; none is dropped.")
        for measure, value in values.items():
            if (item, seed) in arm.values[measure]:
                cause = f"the {measure} of arm {arm.name!r} on item {item!r}, seed {seed} is repeated"
                raise InputError(cause, "Keep one row for each arm, item and seed.")
            arm.values[measure][item, seed] = value
            for column in "group", "stratum":
                label = unescaped(row.cells.get(column, ""))
                if label and (first := self.labels.setdefault((measure, column, item), label)) != label:
                    raise InputError(f"item {item!r} has {column} {label!r} here and {first!r} above", "Keep one.")

    def _take_settings(self, settings: dict[str, Any]) -> None:
        for column, value in settings.items():
            if (first := self.settings.setdefault(column, value)) != value:
                raise InputError(f"{column} is {value} here and {first} above", "A table is judged by one rule.")

    def _cells(self, measure: str) -> dict[str, Cells]:
        """By arm. Every arm that has the measure must have it on the same items and seeds."""
        found = {
            arm.name: arm.values[measure] for arm in self.arms.values() if arm.values[measure] or measure == "effect"
        }
        items = list(dict.fromkeys(item for values in found.values() for item, _ in values))
        seeds = list(dict.fromkeys(seed for values in found.values() for _, seed in values))
        groups, strata = (
            [self.labels.get((measure, column, item)) for item in items] for column in ("group", "stratum")
        )
        cells = {}
        for name, values in found.items():
            try:
                grid = np.array([[values[item, seed] for seed in seeds] for item in items])
            except KeyError as error:
                item, seed = error.args[0]
                cause = f"the {measure} of arm {name!r} on item {item!r}, seed {seed} is missing"
                raise InputError(cause, "Every arm needs every item and seed; none is dropped.") from None
            cells[name] = Cells(grid, items, seeds, groups if any(groups) else None, strata if any(strata) else None)
        return cells

    def effects(self) -> Effects:
        by_role = {role: [arm for arm in self.arms.values() if arm.role == role] for role in _ROLES}
        if not any(arm.values["effect"] for arm in by_role["feature"]):
            raise InputError("no row gives an effect for the role feature", "Add the rows of the feature under test.")
        for role, arms in by_role.items():
            if role != "control" and len(arms) > 1:
                cause = f"the arms {arms[0].name!r} and {arms[1].name!r} both have the role {role}"
                raise InputError(cause, "Only controls come several at a time. Judge each claim in its own table.")
        planned, controls = self.settings.get("planned_controls"), len(by_role["control"])
        if planned is not None and planned < controls:
            raise InputError(f"there are {controls} controls, and {planned} were planned", "Correct planned_controls.")
        effect, collateral = map(self._cells, _MEASURES)
        measured = [MeasuredArm(name, arm.role, effect[name], collateral.get(name)) for name, arm in self.arms.items()]
        return Effects(measured, planned)


def read_effects(path: Path) -> tuple[Effects, dict[str, Any]]:
    """The measurements, and those keys of a `Rule` that the table carries."""
    with blaming(path):
        reader = _Reader(path)
        keys = {"rule": "name", "rule_seed": "seed"} | {name: name for name in THRESHOLDS}
        return reader.effects(), {keys[name]: value for name, value in reader.settings.items() if name in keys}
