"""The `[rule]` table: which steering rule judges, and its thresholds."""

from typing import Annotated, Literal

from pydantic import Field

from defeater.study.section import Positive, Section, Seed


class Rule(Section):
    name: Literal["strict", "classic"] = "strict"
    min_effect: Positive
    max_collateral: Annotated[float, Field(ge=0, strict=True)]
    min_seed_effect: float | None = None  # classic; None: half of min_effect
    tolerance: Positive | None = None  # strict; None: a tenth of min_effect
    seed: Seed = 0  # classic: draws the sign flips

    @property
    def seed_minimum(self) -> float:
        return self.min_effect / 2 if self.min_seed_effect is None else self.min_seed_effect

    @property
    def zero_tolerance(self) -> float:
        return self.tolerance or self.min_effect / 10

    def resolved(self) -> "Rule":
        """The same rule with every default written out, as a lock holds it."""
        return self.model_copy(update={"min_seed_effect": self.seed_minimum, "tolerance": self.zero_tolerance})
