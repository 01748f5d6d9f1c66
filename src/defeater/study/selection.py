"""A rule that picks latents on discovery items, frozen before any latent is seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from defeater.errors import InputError, nearest
from defeater.study.item import Item
from defeater.study.section import Count, Section, Text, Texts


class Selection(Section):
    words: Texts = ()  # latents that fire on these words, and little else
    pairs: Text | None = None  # a column with each item's counterpart: latents that fire more on the item
    variable: Text | None = None  # a column of numbers or classes: latents that rise or fall with it
    positive: Text | None = None  # the class that counts as 1, if the variable is not a number
    score: StrictBool = False  # latents that rise or fall with the study's metric, on unsteered items
    by: Literal["correlation", "difference"] | None = None  # None: correlation for words, else difference
    count: Annotated[Count, Field(le=256)] = 1

    @model_validator(mode="after")
    def _has_one_kind_of_evidence(self) -> Self:
        if sum(map(bool, (self.words, self.pairs, self.variable, self.score))) != 1:
            raise ValueError("give exactly one of `words`, `pairs`, `variable` and `score`")
        if self.positive and not self.variable:
            raise ValueError("`positive` names a class of `variable`, which is not given")
        if not all(word.strip() for word in self.words):
            raise ValueError("a word is blank")
        return self

    def counterparts(self, items: Sequence[Item]) -> list[Item]:
        """The other side of each pair. The model reads these too, so they must not be held-out prompts."""
        if self.pairs is None:
            return []
        return [replace(item, id=f"{item.id}:{self.pairs}", prompt=_cell(item, self.pairs)) for item in items]

    def labelled(self, items: Sequence[Item]) -> tuple[list[Item], list[float]]:
        """The items that the model reads, and each one's value of the variable. Words and scores give none."""
        if self.pairs:
            return [*items, *self.counterparts(items)], [1.0] * len(items) + [0.0] * len(items)
        if not self.variable:
            return list(items), []
        cells = [_cell(item, self.variable) for item in items]
        try:
            values = [float(cell == self.positive if self.positive else cell) for cell in cells]
        except ValueError:
            raise InputError(
                f"the column {self.variable!r} does not hold numbers",
                f"Name the class that counts as 1 with `positive`: one of {sorted(set(cells))[:8]}.",
            ) from None
        if len(set(values)) < 2 or not all(abs(value) < 1e30 for value in values):
            raise InputError(
                f"the column {self.variable!r} needs two or more different finite values, and has "
                f"{sorted(set(cells))[:8]}" + (f" with {self.positive!r} as the positive class" * bool(self.positive)),
                "Give discovery items on both sides of the variable.",
            )
        return list(items), values


def _cell(item: Item, column: str) -> str:
    cells = {"group": item.group or "", "stratum": item.stratum or "", **item.columns}
    if not (cell := cells.get(column) or cells.get(column.casefold())):
        raise InputError(
            f"item {item.id} has nothing in the column {column!r}",
            f"{nearest(column, item.columns.keys() - {column})}Give every discovery item a value there.",
        )
    return cell
