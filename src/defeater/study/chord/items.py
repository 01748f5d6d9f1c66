"""A chord study's items: counterfactual pairs, from a design or from plain tables.

However they were written, items come out in pairs, level 0 and then level 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from defeater.errors import InputError, blaming, nearest
from defeater.study.chord.design import Design, build
from defeater.study.item import Item
from defeater.study.items import ItemSource, read_items
from defeater.study.load import read_toml, validated
from defeater.study.section import Section, Text

TASK_SPLITS = ("discovery", "test", "probe", "training")


class CrossedItems(Section):
    """Either a design file, or a table for each split."""

    design: Text | None = None
    discovery: Text | None = None
    test: Text | None = None
    probe: Text | None = None  # another task, on which probes are fitted
    training: Text | None = None  # task text for the SAEs
    reference: ItemSource  # unrelated text
    templates: Literal["fixed", "sampled"] = "fixed"  # "sampled": each paraphrase is one unit of the statistics

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        tables = [self.discovery, self.test, self.probe, self.training]
        if any(tables) if self.design else not all(tables[:2]):
            raise ValueError("give either `design`, or tables for `discovery` and `test`")
        return self

    def files(self) -> dict[str, str]:
        return {f"items.{key}": path for key, path in self if key != "templates" and isinstance(path, str)}

    def read(self, folder: Path) -> dict[str, list[Item]]:
        sources: dict[str, ItemSource] = {split: path for split in TASK_SPLITS if (path := getattr(self, split))}
        if self.design:
            with blaming(folder / self.design):
                design = validated(Design, read_toml(folder / self.design))
                sources = {split: tuple(rows) for split, rows in build(design).items()}
        splits = {split: read_items(source, split, folder) for split, source in sources.items()}
        for split in splits.keys() - {"training"}:
            with blaming(folder / (self.design or getattr(self, split))):
                splits[split] = self._in_pairs(splits[split])
        return splits | {"reference": read_items(self.reference, "reference", folder)}

    def _in_pairs(self, items: Sequence[Item]) -> list[Item]:
        pairs: dict[str, list[Item]] = {}
        for item in items:
            pairs.setdefault(cell(item, "pair").strip(), []).append(item)
        ordered = []
        for name, pair in pairs.items():
            if sorted(flags(pair, "level")) != [False, True]:
                raise InputError(
                    f"pair {name!r} is not one item of level 0 and one of level 1",
                    "Give every item one counterfactual twin, with the same `pair` and the other `level`.",
                )
            groups = {cell(item, "paraphrase") if self.templates == "sampled" else item.group for item in pair}
            if len(groups) > 1:
                raise InputError(
                    f"the twins of pair {name!r} lie in different groups",
                    "Twins are not independent: give them the same `group` and `paraphrase`.",
                )
            group = groups.pop() or f"pair {name}"
            ordered += [
                replace(item, target=(cell(item, "high"),), contrast=(cell(item, "low"),), group=group)
                for item in sorted(pair, key=lambda item: flags([item], "level")[0])
            ]
        return ordered


def cell(item: Item, column: str) -> str:
    if column not in item.columns:
        raise InputError(
            f"item {item.id} has no {column!r}",
            f"{nearest(column, item.columns)}Fill that column of the table, or add that factor to the design.",
        )
    return item.columns[column]


def figures(items: Sequence[Item], column: str) -> np.ndarray:
    def figure(item: Item) -> float:
        text = cell(item, column)
        try:
            return float(np.asarray_chkfinite(text, dtype=float))
        except ValueError:
            raise InputError(f"item {item.id} has {column} = {text!r}", "Write a number there.") from None

    return np.array([figure(item) for item in items])


def flags(items: Sequence[Item], column: str) -> np.ndarray:
    values = figures(items, column)
    for item, value in zip(items, values, strict=True):
        if value not in (0, 1):
            raise InputError(f"item {item.id} has {column} = {value:g}", "Write 0 or 1 there.")
    return values == 1


def opposed(items: Sequence[Item], rival: str) -> np.ndarray:
    """Where the rival, named by its column, predicts the wrong answer."""
    return flags(items, rival) != flags(items, "level")


def twins(count: int) -> np.ndarray:
    """The index of each item's counterfactual twin."""
    return np.arange(count) ^ 1


def irrelevant(items: Sequence[Item]) -> dict[int, Item]:
    """Prompts that keep an item's key word where it no longer matters, by the index of that level-1 item."""
    return {
        index: replace(item, id=f"{item.id}-irrelevant", prompt=item.columns["irrelevant"])
        for index, item in enumerate(items)
        if index % 2 and "irrelevant" in item.columns
    }
