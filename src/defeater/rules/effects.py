"""The held-out measurements of one steering claim, as the rules read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Role = Literal["feature", "control", "planted", "reverse", "zero", "positive"]


@dataclass(frozen=True)
class Cells:
    """One number for each item and seed."""

    values: np.ndarray  # [item, seed]
    items: Sequence[str]
    seeds: Sequence[int]
    groups: Sequence[str | None] | None = None  # by item; None stands alone
    strata: Sequence[str | None] | None = None  # by item; stand in for seeds when there is one seed


@dataclass(frozen=True)
class MeasuredArm:
    name: str
    role: Role
    effect: Cells  # score minus the unsteered score; the same items and seeds in every arm
    collateral: Cells | None = None  # on the same items or on others; the feature and the planted fake have it


@dataclass(frozen=True)
class Effects:
    arms: Sequence[MeasuredArm]  # controls in their sealed order
    planned_controls: int | None = None  # more than were measured if the run stopped early; None: all are here
    control_means: Sequence[float] | np.ndarray = ()  # controls known by their mean alone, as in an audit

    def one(self, role: Role) -> MeasuredArm | None:
        return next((arm for arm in self.arms if arm.role == role), None)

    @property
    def feature(self) -> MeasuredArm:
        return next(arm for arm in self.arms if arm.role == "feature")

    @property
    def controls(self) -> list[MeasuredArm]:
        return [arm for arm in self.arms if arm.role == "control"]
