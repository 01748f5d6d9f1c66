"""What every kind of study declares, and what freezing needs to know of it."""

from pathlib import Path

from defeater.study.item import Item
from defeater.study.items import ItemSource, read_items
from defeater.study.model import Metric, ModelSpec
from defeater.study.sae import SaeSpec
from defeater.study.section import Section, Text

STUDY_FILE = "study.toml"
PRIVATE_FILE = "private.toml"
HELD_OUT = "test"


class Splits(Section):
    calibration: ItemSource  # choose the dose
    test: ItemSource  # held out until every choice is sealed
    reference: ItemSource  # neutral: densities, and collateral on text
    discovery: ItemSource | None = None  # choose the latents

    def files(self) -> dict[str, str]:
        return {f"items.{split}": source for split, source in self if isinstance(source, str)}

    def read(self, folder: Path) -> dict[str, list[Item]]:
        return {split: read_items(source, split, folder) for split, source in self if source is not None}


class Study(Section):
    kind: str
    claim: Text
    model: ModelSpec
    sae: SaeSpec | None = None

    def models(self) -> dict[str, ModelSpec]:
        """By field, as are the SAEs. Each is pinned."""
        return {"model": self.model}

    def saes(self) -> dict[str, SaeSpec]:
        return {"sae": self.sae} if self.sae else {}

    def metrics(self) -> dict[str, Metric]:
        """By field. Those with a `source` are pinned."""
        return {}

    def files(self) -> dict[str, str]:
        """The paths of the user's files, by field. The lock holds their hashes."""
        return {}

    def read_items(self, folder: Path) -> dict[str, list[Item]]:
        """By split. The one named "test" is held out."""
        raise NotImplementedError
