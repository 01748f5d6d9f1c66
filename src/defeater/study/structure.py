"""A structure study: do several profiles organise together, beyond what their task variables explain?"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from defeater.errors import blaming
from defeater.study.base import Study
from defeater.study.chord.design import Design, Slots, build
from defeater.study.chord.schema import Token
from defeater.study.gates import Thresholds
from defeater.study.item import Item
from defeater.study.items import ItemSource, read_items
from defeater.study.language import LanguageSpec
from defeater.study.load import read_toml, validated
from defeater.study.sae import SaeSpec
from defeater.study.section import Count, Section, Seed, Text, Texts


class Profile(Section):
    """One direction, built from the latents whose activity differs most with a task variable."""

    name: Text
    column: Text  # the variable, 0 or 1
    site: Text
    position: Token = "last"
    latents: Annotated[Count, Field(le=256)] = 4
    sae: SaeSpec | None = None  # None: the study's


class Relation(Section):
    """`second` is read downstream of `first`, so that switching one can move the other."""

    kind: Literal["co-occurrence", "exclusion", "transition"]
    first: Text
    second: Text

    @property
    def name(self) -> str:
        verb = {"co-occurrence": "brings on", "exclusion": "holds off", "transition": "is followed by"}[self.kind]
        return f"{self.first} {verb} {self.second}"


class _Unanswered(Design):
    """No answer is scored here."""

    high: str = ""
    low: str = ""
    irrelevant: Slots = Field(default_factory=dict)


class Items(Section):
    design: Text | None = None
    discovery: ItemSource | None = None
    test: ItemSource | None = None
    reference: ItemSource  # unrelated text, for the load check
    labels: Texts = ()  # further columns of the independent account, beside the profiles' own
    nuisances: Texts = ()  # numeric columns, beside length and activation norm

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if {self.discovery is None, self.test is None} != {self.design is not None}:
            raise ValueError("give either `design`, or both `discovery` and `test`")
        return self


class StructureStudy(Study):
    kind: Literal["structure"]
    seed: Seed = 0  # deals the jackknife's blocks
    model: LanguageSpec
    profiles: Annotated[tuple[Profile, ...], Field(min_length=2, max_length=16)]
    relations: Annotated[tuple[Relation, ...], Field(min_length=1, max_length=64)]
    items: Items
    thresholds: Thresholds = Thresholds()

    @model_validator(mode="after")
    def _is_connected(self) -> Self:
        names = [profile.name for profile in self.profiles]
        if len(set(names)) < len(names) or len({profile.column for profile in self.profiles}) < len(names):
            raise ValueError("give each profile its own `name` and its own `column`")
        if unknown := {end for r in self.relations for end in (r.first, r.second)} - set(names):
            raise ValueError(f"relate only the profiles {names}, and not {min(unknown)!r}")
        if len({(relation.first, relation.second) for relation in self.relations}) < len(self.relations):
            raise ValueError("declare one relation for each `first` and `second`")
        if not self.sae and not all(profile.sae for profile in self.profiles):
            raise ValueError("add a [sae.train] recipe, or give every profile its own `sae`")
        return self

    def ends(self, relation: Relation) -> tuple[int, int]:
        names = [profile.name for profile in self.profiles]
        return names.index(relation.first), names.index(relation.second)

    def sae_field(self, profile: int) -> str:
        return f"profiles[{profile}].sae" if self.profiles[profile].sae else "sae"

    def saes(self) -> dict[str, SaeSpec]:
        return super().saes() | {
            self.sae_field(n): profile.sae for n, profile in enumerate(self.profiles) if profile.sae
        }

    def files(self) -> dict[str, str]:
        return {f"items.{key}": path for key, path in self.items if isinstance(path, str)}

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        items = self.items
        sources = {"discovery": items.discovery or (), "test": items.test or (), "reference": items.reference}
        if items.design:
            with blaming(folder / items.design):
                rows = build(validated(_Unanswered, read_toml(folder / items.design)))
            sources |= {split: tuple(rows[split]) for split in rows}
        splits = {split: read_items(source, split, folder) for split, source in sources.items()}
        # The twins of a pair share their words, so they are one unit.
        return {
            split: [replace(item, group=item.group or item.columns.get("pair")) for item in splits[split]]
            for split in splits
        }
