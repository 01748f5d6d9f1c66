"""A chord study: does a unit deserve its name?"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from defeater.study.base import Study
from defeater.study.chord.dossier import Dossier
from defeater.study.chord.items import CrossedItems
from defeater.study.gates import TOO_FINE, Failure, Grain, Thresholds
from defeater.study.item import Item
from defeater.study.language import LanguageSpec
from defeater.study.positions import Span
from defeater.study.sae import SaeSpec
from defeater.study.section import Count, Index, Positive, Section, Seed, Text, Texts

Token = Literal["last"] | tuple[StrictInt] | Span  # one position of each item


class Unit(Section):
    """Where the unit is looked for."""

    site: Text
    position: Token = "last"
    cue: Span  # the words at which the variable first becomes available
    select_on: Literal["all", "agreeing"] = "all"  # discovery items; "agreeing" is what an uncrossed search sees


class GrainSpec(Section):
    kind: Grain
    latents: Count = 1  # how many the rule picks in each SAE
    rank: Count = 1
    after: tuple[Failure, ...] = TOO_FINE  # tried only if the grain before it fell short in no other way
    sites: Texts = ()  # circuit: its further nodes; node 0 is at the unit's site
    edges: tuple[tuple[Index, Index], ...] = ()  # circuit: from node, to node

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind in ("latent", "hierarchy") and self.latents > 1:
            raise ValueError(f'a {self.kind} is about one latent; for several, use kind = "subspace"')
        if self.rank > self.latents:
            raise ValueError("`rank` cannot exceed `latents`")
        if self.kind != "circuit" and (self.sites or self.edges):
            raise ValueError("only a circuit has `sites` and `edges`")
        if self.kind == "circuit" and {node for edge in self.edges for node in edge} != set(
            range(max(2, len(self.sites) + 1))
        ):
            raise ValueError("a circuit needs further `sites`, and `edges` such as [[0, 1]] that touch every node")
        return self


class Member(SaeSpec):
    """A further SAE. Its site and width say whether it repeats the seed, the width or the layer."""

    site: Text


class OtherModel(Section):
    """Another model family that the claim spans."""

    model: LanguageSpec
    site: Text
    sae: SaeSpec | None = None  # None: trained by the study's own recipe


class Family(Section):
    """The replicates. `seeds`, `widths` and `sites` each vary one thing in the `[sae.train]` recipe."""

    seeds: tuple[Seed, ...] = ()
    widths: tuple[Count, ...] = ()
    sites: Texts = ()
    saes: tuple[Member, ...] = ()
    models: tuple[OtherModel, ...] = ()


class Rival(Section):
    column: Text  # 1 where the rival predicts what level 1 predicts, else 0
    name: Text
    lexical: StrictBool = False


class Indicator(Section):
    """One reading of the variable.

    "label" is the item's level, "behaviour" the model's own preference, "probe" a linear probe fitted on the probe
    split, "patch" what the preference owes to the whole activation at the cue, and "column" a figure of the user's.
    """

    kind: Literal["label", "behaviour", "probe", "patch", "column"]
    site: Text | None = None  # probe and patch; None: the unit's
    column: Text | None = None
    evidence: Text | None = None  # column: what it was read from
    sign: Literal[1, -1] = 1

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if {self.column is not None, self.evidence is not None} != {self.kind == "column"}:
            raise ValueError('`column` and `evidence` go together, and only with kind = "column"')
        if self.site and self.kind not in ("probe", "patch"):
            raise ValueError("only a probe or a patch has a `site`")
        return self

    @property
    def name(self) -> str:
        return self.column or self.kind


class Steer(Section):
    doses: Annotated[tuple[Positive, ...], Field(min_length=2, max_length=16)] = (0.05, 0.1, 0.2, 0.4)  # median norms
    controls: Annotated[Count, Field(le=9999)] = 99


class ChordStudy(Study):
    kind: Literal["chord"]
    seed: Seed = 0  # draws the controls, the planted fake and the jackknife's blocks
    dossier: Dossier
    model: LanguageSpec
    sae: SaeSpec  # the reference
    family: Family
    unit: Unit
    grains: Annotated[tuple[GrainSpec, ...], Field(min_length=1, max_length=8)]
    items: CrossedItems
    rivals: tuple[Rival, ...]
    indicators: tuple[Indicator, ...]
    steer: Steer = Steer()
    thresholds: Thresholds = Thresholds()

    def files(self) -> dict[str, str]:
        return self.items.files()

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        return self.items.read(folder)
