"""A steering study's record, read as choices and effects. No model is needed."""

from itertools import count, takewhile
from typing import Any, cast

from defeater.protocols.common import choices
from defeater.protocols.common.stored import Steered
from defeater.record.measurement import Measurement, is_measured, read_measurement
from defeater.rules.effects import Cells, Effects, MeasuredArm, Role
from defeater.study.steering import SteeringStudy


class Stored(Steered[SteeringStudy]):
    def site(self) -> str:
        return choices.checked_site(self.record.read("load"), str(self.study.feature.site))

    def controls(self) -> list[list[int]]:
        """The controls' latents. A raw vector's controls have none."""
        unit, controls = self.record.read("unit"), self.study.controls
        assert controls.count
        if not unit["latents"]:
            return [[]] * controls.count
        return choices.matched_controls(unit["density"], unit["latents"], controls.count, controls.seed)

    def dose_curve(self) -> tuple[dict[float, Cells], dict[float, Cells]]:
        """The feature's calibration effect and collateral, by dose."""
        study, items = self.study, self.record.items("calibration")
        scored = read_measurement(self.record, "calibration")
        collateral = self.collateral("calibration", 0, scored, items)
        arms = {dose: choices.dose_arm("feature", dose) for dose in study.steer.doses or ()}
        effects = {dose: choices.rise(scored, "score", arm, items) for dose, arm in arms.items()}
        return effects, {dose: collateral(arm) for dose, arm in arms.items()}

    def rounding(self) -> dict[float, float]:
        return dict(zip(self.study.steer.doses or (), self.record.read("unit")["rounding"], strict=True))

    def choices(self) -> dict[str, Any]:
        site, controls = self.site(), self.controls()
        dose, positive = choices.sealed_dose(*self.dose_curve(), self.rounding(), self.study.rule), None
        if self.study.rule.name == "strict":
            scored, items = read_measurement(self.record, "calibration"), self.record.items("calibration")
            positive = choices.positive_dose(scored, items)
        latents = self.record.read("unit")["latents"]
        return {"site": site, "latents": latents, "controls": controls, "dose": dose, "positive_dose": positive}

    def blocks(self) -> list[Measurement]:
        """The held-out scores. The first block starts with the unsteered arm."""
        names = takewhile(lambda name: is_measured(self.record, name), (f"test-{number}" for number in count(1)))
        return [read_measurement(self.record, name) for name in names]

    def effects(self, blocks: list[Measurement]) -> Effects:
        items = self.record.held_out(self.record.sealed())
        collateral = self.collateral("test", 1, blocks[0], items)
        arms = [
            MeasuredArm(
                name,
                cast(Role, name.partition("-")[0]),
                choices.rise(block, "score", name, items, baseline=blocks[0]),
                collateral(name) if name in ("feature", "planted") else None,
            )
            for block in blocks
            for name in block.arms
            if name != "unsteered"
        ]
        return Effects(arms, self.study.controls.count)
