"""A study that is still being written: as much of it as training an SAE and exploring its latents need."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from defeater.errors import blaming
from defeater.study.base import HELD_OUT, STUDY_FILE, Study
from defeater.study.item import Item, fingerprint
from defeater.study.items import ItemSource, read_items
from defeater.study.load import load_study, read_toml, study_file, validated
from defeater.study.model import Metric
from defeater.study.positions import Positions, surveyed
from defeater.study.section import Index, OneOrMore, Section, Seed, Text
from defeater.study.selection import Selection


class _Part(Section):
    model_config = ConfigDict(extra="ignore")


class Sketch(_Part):
    """A `[feature]` table that need not name its latents yet."""

    site: Text | None = None
    latents: Annotated[tuple[Index, ...], OneOrMore] = ()
    select: Selection | None = None


class _Steer(_Part):
    positions: Positions | None = None
    seeds: tuple[Seed, ...] = (0,)


class _Unit(_Part):
    site: Text | None = None
    position: Positions = "last"


class _Splits(_Part):
    discovery: ItemSource | None = None
    calibration: ItemSource | None = None
    test: ItemSource | None = None


class Outline(Study):
    model_config = ConfigDict(extra="ignore")

    kind: str = "steering"
    claim: str = ""
    feature: Sketch = Sketch()
    unit: _Unit | None = None  # a chord's counterpart of `feature`
    labels: _Unit | None = None  # an audit's
    steer: _Steer = _Steer()
    metric: Metric | None = None
    items: dict[str, Any] = Field(default_factory=dict)

    @property
    def site(self) -> str | None:
        return (self.unit or self.labels or self.feature).site

    @property
    def positions(self) -> Positions | None:
        return self.unit.position if self.unit else self.steer.positions

    @property
    def grid(self) -> Positions:
        return surveyed(self.positions)

    def metrics(self) -> dict[str, Metric]:
        return {"metric": self.metric} if self.metric else {}

    def split(self, name: str, folder: Path) -> list[Item]:
        """One split's items, or none if it is not declared."""
        with blaming(folder / STUDY_FILE):
            if self.kind == "chord" or "design" in self.items:
                return load_study(folder).read_items(folder).get(name, [])
            source = getattr(validated(_Splits, self.items), name)
            return [] if source is None else read_items(source, name, folder)

    def held_out(self, folder: Path) -> frozenset[str]:
        return frozenset(fingerprint(item.prompt) for item in self.split(HELD_OUT, folder))


def load_outline(folder: Path) -> Outline:
    with blaming(path := study_file(folder)):
        return validated(Outline, read_toml(path))
