"""Crossed items with counterfactual pairs, built from templates and fillers.

A template names slots in braces. A slot is set by the level of a factor, or is a draw from a pool of fillers:
`{name}`, a different draw `{name#2}`, or one form of a draw `{noun.plural}`. Slots may hold slots. The two items of
a pair share every draw and every factor but `level`.
"""

import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from defeater.errors import InputError, nearest
from defeater.study.item import fingerprint
from defeater.study.section import Count, Section, Seed, Text, Texts

Slots = dict[str, str]
Factors = dict[str, Annotated[dict[str, Slots], Field(min_length=1)]]  # factor: level: slot: text
Fillers = dict[str, Annotated[tuple[Text | Slots, ...], Field(min_length=1)]]

_SLOT = re.compile(r"\{\{|\}\}|\{(\w+)(?:#([1-9]\d{0,3}))?(?:\.(\w+))?\}")
_MOST_CELLS = 100_000
_LONGEST_TEXT = 100_000
_TRIES = 200


class Split(Section):
    """Its factors and fillers replace the shared ones of the same name."""

    pairs: Annotated[Count, Field(le=50_000)]
    templates: Annotated[Texts, Field(min_length=1)]
    factors: Factors = Field(default_factory=dict)
    fillers: Fillers = Field(default_factory=dict)


class Design(Section):
    seed: Seed = 0
    high: Text  # the answer that level 1 predicts
    low: Text
    irrelevant: Slots  # replaces these slots of a level-1 item, so that its key word stays but no longer matters
    factors: Factors
    fillers: Fillers = Field(default_factory=dict)
    discovery: Split
    test: Split
    probe: Split | None = None
    training: Split | None = None


def build(design: Design) -> dict[str, list[Slots]]:
    """The rows of each split, as plain tables would hold them. No prompt comes twice."""
    seen: set[str] = set()
    return {name: _rows(design, name, split, seen) for name, split in design if isinstance(split, Split)}


def _rows(design: Design, name: str, split: Split, seen: set[str]) -> list[Slots]:
    factors, fillers = design.factors | split.factors, design.fillers | split.fillers
    levels = factors.pop("level", {})
    if set(levels) != {"0", "1"}:
        raise InputError(
            "the variable needs the levels 0 and 1",
            "Add [factors.level.0] and [factors.level.1], each setting the slots that differ.",
            field="factors.level",
        )
    # Only `random()` is promised to give the same numbers in every version of Python.
    chance = random.Random(f"{design.seed} {name}")
    rows: list[Slots] = []
    for pair, (template, cell) in zip(range(split.pairs), _cells(split.templates, factors, chance), strict=False):
        shared = {slot: text for factor, level in cell.items() for slot, text in factors[factor][level].items()}
        shared |= {"prompt": split.templates[template], "high": design.high, "low": design.low}
        for _ in range(_TRIES):
            draws = _Draws(fillers, chance)
            twins = [{slot: draws.fill(slot, shared | levels[n]) for slot in shared | levels[n]} for n in "01"]
            prompts = {fingerprint(twin["prompt"]) for twin in twins}
            if not prompts & seen:
                break
        else:
            raise InputError(
                f"the fillers ran out of new prompts after {pair} pairs",
                "Add fillers or templates, or ask for fewer pairs.",
                field=f"{name}.pairs",
            )
        if len(prompts) == 1:
            raise InputError(
                f"both levels give the prompt {twins[0]['prompt'][:60]!r}",
                "Use a slot that [factors.level] sets in every template.",
                field=f"{name}.templates",
            )
        seen |= prompts
        twins[1]["irrelevant"] = draws.fill("prompt", shared | levels["1"] | design.irrelevant)
        labels = cell | {"pair": str(pair + 1), "paraphrase": str(template + 1)}
        rows += [twin | labels | {"level": str(level)} for level, twin in enumerate(twins)]
    return rows


def _cells(templates: tuple[str, ...], factors: Factors, chance: random.Random) -> Iterator[tuple[int, Slots]]:
    """Every template with every combination of levels, in a seeded order, over and over."""
    if len(templates) * math.prod(map(len, factors.values())) > _MOST_CELLS:
        raise InputError(
            f"the factors cross into more than {_MOST_CELLS:,} cells",
            "Turn the factors that no gate reads into fillers.",
            field="factors",
        )
    combinations = [dict(zip(factors, cell, strict=True)) for cell in itertools.product(*factors.values())]
    return itertools.cycle(
        sorted(itertools.product(range(len(templates)), combinations), key=lambda _: chance.random())
    )


class _Draws:
    """The fillers of one pair, each drawn when it is first needed."""

    def __init__(self, fillers: Fillers, chance: random.Random) -> None:
        self._fillers, self._chance = fillers, chance
        self._drawn: dict[str, list[str | Slots]] = {}

    def fill(self, slot: str, slots: Mapping[str, str]) -> str:
        filled: dict[str, str] = {}

        def expand(slot: str, within: tuple[str, ...]) -> str:
            def replace(match: re.Match[str]) -> str:
                name, number, form = match.groups()
                if name is None:
                    return match[0][0]
                if name in slots:
                    return expand(name, (*within, slot))
                if name in self._fillers:
                    return self._draw(name, int(number or 1), form)
                raise InputError(
                    f"nothing sets the slot {match[0]}",
                    f"{nearest(name, [*slots, *self._fillers])}Set it under [fillers] or in every level of a factor.",
                )

            if slot in within or len(within) > 50:
                raise InputError(f"the slot {{{slot}}} is defined through itself", "Give one of the slots plain text.")
            if slot not in filled:
                filled[slot] = _SLOT.sub(replace, slots[slot])
            if len(filled[slot]) > _LONGEST_TEXT:
                raise InputError(f"the slot {{{slot}}} grows past {_LONGEST_TEXT:,} characters", "Shorten it.")
            return filled[slot]

        return expand(slot, ())

    def _draw(self, pool: str, number: int, form: str | None) -> str:
        drawn = self._drawn.setdefault(pool, [])
        while len(drawn) < number:
            left = [filler for filler in self._fillers[pool] if filler not in drawn]
            if not left:
                raise InputError(f"{number} different fillers are needed", "Add more.", field=f"fillers.{pool}")
            drawn.append(left[int(self._chance.random() * len(left))])
        filler = drawn[number - 1]
        text = filler.get(form or "") if isinstance(filler, dict) else None if form else filler
        if text is None:
            raise InputError(
                f"the filler {filler!r} does not fit {{{pool}{'.' + form if form else ''}}}",
                "Write {pool} for plain text, and {pool.form} for fillers that are tables with that form.",
                field=f"fillers.{pool}",
            )
        return text
