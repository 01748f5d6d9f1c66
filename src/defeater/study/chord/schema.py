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
from defeater.study.model import ModelSpec
from defeater.study.positions import Span
from defeater.study.sae import SaeSpec
from defeater.study.section import Count, Index, Positive, Section, Seed, Text, Texts

Token = Literal["last"] | tuple[StrictInt] | Span  # one position of each item
Timing = Literal["before", "at", "after"]  # relative to the cue


class Search(Section):
    """Where and how the unit is looked for. Each rival is looked for in the same way."""

    site: Text
    position: Token = "last"
    cue: Span  # the words at which the variable first becomes available
    by: Literal["difference", "correlation"] = "difference"  # how latents are ranked against the variable
    select_on: Literal["all", "agreeing"] = "all"  # "agreeing": only items that no lexical rival opposes

    @property
    def course(self) -> dict[Timing, Token]:
        """The positions that are patched."""
        before = self.cue.model_copy(update={"part": "first", "offset": self.cue.offset - 1})
        return {"before": before, "at": self.cue.model_copy(update={"part": "last"}), "after": self.position}


class GrainSpec(Section):
    kind: Grain
    latents: Annotated[Count, Field(le=256)] = 1  # how many the rule picks in each SAE
    rank: Count = 1
    after: tuple[Failure, ...] = TOO_FINE  # tried only if the grain before it fell short in no other way
    sites: Texts = ()  # circuit: its further nodes; node 0 is at the unit's site
    edges: tuple[tuple[Index, Index], ...] = ()  # circuit: from node, to node

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind in ("latent", "hierarchy") and self.latents > 1:
            raise ValueError(f'use kind = "subspace" for several latents; a {self.kind} is about one')
        if self.rank > self.latents:
            raise ValueError("keep `rank` at or below `latents`")
        if self.kind != "circuit" and (self.sites or self.edges):
            raise ValueError("give `sites` and `edges` only to a circuit")
        touched = {node for edge in self.edges for node in edge}
        if self.kind == "circuit" and not (self.sites and touched == set(range(len(self.sites) + 1))):
            raise ValueError("give a circuit further `sites`, and `edges` such as [[0, 1]] that touch every node")
        if any(upstream >= downstream for upstream, downstream in self.edges):
            raise ValueError("list `sites` in the order of the forward pass, and let each edge lead to a later one")
        return self


class ReadySae(SaeSpec):
    """A further SAE from a file. Its site and width say whether it repeats the seed, the width or the layer."""

    source: Text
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
    saes: tuple[ReadySae, ...] = ()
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
            raise ValueError('give `column` and `evidence` together, and only with kind = "column"')
        if self.site and self.kind not in ("probe", "patch"):
            raise ValueError("give a `site` only to a probe or a patch")
        return self

    @property
    def name(self) -> str:
        return self.column or self.kind


class Doses(Section):
    doses: Annotated[tuple[Positive, ...], Field(min_length=2, max_length=16)] = (0.05, 0.1, 0.2, 0.4)  # median norms
    controls: Annotated[Count, Field(le=9999)] = 99


class ChordStudy(Study):
    kind: Literal["chord"]
    seed: Seed = 0  # draws the controls, the planted fake and the jackknife's blocks
    dossier: Dossier
    model: LanguageSpec
    sae: SaeSpec  # the reference
    family: Family
    unit: Search
    grains: Annotated[tuple[GrainSpec, ...], Field(min_length=1, max_length=8)]
    items: CrossedItems
    rivals: tuple[Rival, ...]
    indicators: tuple[Indicator, ...]
    steer: Doses = Doses()
    thresholds: Thresholds = Thresholds()

    def models(self) -> dict[str, ModelSpec]:
        others = {f"family.models[{n}].model": other.model for n, other in enumerate(self.family.models)}
        return {"model": self.model, **others}

    def saes(self) -> dict[str, SaeSpec]:
        ready = {f"family.saes[{n}]": sae for n, sae in enumerate(self.family.saes)}
        others = {f"family.models[{n}].sae": other.sae for n, other in enumerate(self.family.models) if other.sae}
        return {"sae": self.sae, **ready, **others}

    def files(self) -> dict[str, str]:
        return self.items.files()

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        return self.items.read(folder)
