"""The phases of a steering study, in order."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from defeater.backends.interface import UNSTEERED, Add, Arm, Exhibit, Readout, Score
from defeater.protocols.common import design
from defeater.protocols.common.arms import Unit, activation_like, planted_rows
from defeater.protocols.common.choices import POSITIVE_DOSES, dose_arm
from defeater.protocols.common.loading import record_load_check, study_sae
from defeater.protocols.common.positive import positive_direction
from defeater.protocols.running.session import Session
from defeater.protocols.steering.stored import Stored
from defeater.protocols.steering.unit import describe_unit
from defeater.record.record import Seal
from defeater.rules.steering import is_settled
from defeater.study.base import HELD_OUT
from defeater.study.language import Contrast
from defeater.study.positions import surveyed
from defeater.study.steering import Steer, SteeringStudy

_PICTURED_CONTROLS = 2
_FIRST_CONTROLS = 12  # enough to refute specificity for a feature that is no better than the rest
_CONTINUED_ITEMS = 3


def conduct(session: Session) -> None:
    run = calibrate(session)
    run.test(session.record.seal(run.stored.choices()))


def calibrate(session: Session) -> "Run":
    """Everything before the seal."""
    record, stored = session.record, Stored(session.record)
    study = stored.study
    declared, seeds = str(study.feature.site), study.steer.seeds or ()
    session.bench.expecting(record.size(HELD_OUT) * len(seeds) * (study.controls.count or 0))

    sae = None if study.feature.vector else study_sae(session, declared, surveyed(study.steer.positions))
    load = record_load_check(session, sae, declared, study.steer, study.rule)
    site = stored.site()
    found = record.step("unit", lambda: describe_unit(session, study, sae, site))
    stored.controls()
    unit = Unit(
        site,
        load["norm"],
        found["rows"],
        np.array(found["weights"]),
        sae,
        tuple(found["latents"]),
        found["output_scale"],
    )
    run = Run(session, stored, study, unit)
    run.try_doses()
    return run


@dataclass(frozen=True)
class Run:
    session: Session
    stored: Stored
    study: SteeringStudy
    unit: Unit

    def try_doses(self) -> None:
        record, steer = self.session.record, self.study.steer

        def arms(edit: Steer) -> list[Arm]:
            return [UNSTEERED, *(self.unit.arm(dose_arm("feature", dose), edit, dose) for dose in steer.doses or ())]

        strict = self.study.rule.name == "strict"
        positives = [self._positive(dose_arm("positive", dose), dose) for dose in POSITIVE_DOSES if strict]
        readouts = self.readouts(damage=True)
        self.session.measure(
            "calibration", record.items("calibration"), arms(steer) + positives, readouts, steer.seeds or ()
        )
        self._collateral("calibration-collateral", arms(design.for_reference(steer)), half=0)

    def test(self, seal: Seal) -> None:
        study, steer, dose = self.study, self.study.steer, seal.choices["dose"]
        items = self.session.record.held_out(seal)
        fake = planted_rows(self.unit.rows.shape, study.controls.planted_seed)

        def judged(edit: Steer) -> list[Arm]:
            return [UNSTEERED, self.unit.arm("feature", edit, dose), self.unit.arm("planted", edit, dose, fake)]

        arms = judged(steer)
        if study.rule.name == "strict":
            arms += [self.unit.arm(name, steer, dose, strength=s) for name, s in (("reverse", -1.0), ("zero", 0.0))]
            arms += [self._positive("positive", seal.choices["positive_dose"])]
        self._collateral("test-collateral", judged(design.for_reference(steer)), half=1)

        blocks = []
        for number, (block, shown) in enumerate(self._blocks(arms, self.controls(seal.choices)), 1):
            readouts = self.readouts(damage=number == 1, exhibit=shown)
            blocks.append(self.session.measure(f"test-{number}", items, block, readouts, steer.seeds or ()))
            if study.controls.curtail and is_settled(self.stored.effects(blocks), study.rule):
                break
        if isinstance(study.metric, Contrast):
            self.session.measure(
                "continuations", items[:_CONTINUED_ITEMS], arms[:2], {"exhibit": Exhibit(study.metric)}
            )

    def _blocks(self, arms: list[Arm], controls: list[Arm]) -> list[tuple[list[Arm], bool]]:
        """The arms in the lots that are measured together, and whether each lot's outputs are kept."""
        study = self.study
        if isinstance(study.metric, Contrast) and study.steer.positions == "last":
            return [(arms + controls, False)]  # an arm costs one token here, so stopping early would save nothing
        pictured = _PICTURED_CONTROLS * (study.model.kind == "diffusion")
        cuts = [0, pictured, *[_FIRST_CONTROLS] * study.controls.curtail, None]
        lots = [(controls[start:end], end == pictured) for start, end in pairwise(cuts)]
        return [(arms, not isinstance(study.metric, Contrast)), *(lot for lot in lots if lot[0])]

    def controls(self, chosen: dict[str, Any]) -> list[Arm]:
        members, sae = chosen["controls"], self.unit.sae
        if sae:
            names = [f"control-{'+'.join(map(str, latents))}" for latents in members]
            rows = sae.directions.numpy()[np.array(members)]
        else:
            names = [f"control-{number}" for number in range(1, len(members) + 1)]
            rows = activation_like(self.session.record.read("unit")["sample"], len(members), self.study.controls.seed)
        return [
            self.unit.arm(name, self.study.steer, chosen["dose"], along)
            for name, along in zip(names, rows, strict=True)
        ]

    def _positive(self, name: str, dose: float) -> Arm:
        study, record, site = self.study, self.session.record, self.unit.site
        assert study.steer.positions is not None

        def find() -> dict[str, np.ndarray]:
            items = record.items("calibration")
            return {
                "direction": positive_direction(self.session, items, site, study.steer, study.controls, study.metric)
            }

        vector = record.step("positive", find)["direction"] * np.float32(dose * self.unit.norm)
        return Arm(name, (Add(site, study.steer.positions, vector, bool(study.steer.reply)),))

    def readouts(self, damage: bool, exhibit: bool = False) -> dict[str, Readout]:
        steer, metric = self.study.steer, self.study.metric
        readouts: dict[str, Readout] = {"score": Score(metric)}
        if damage and not design.on_reference(steer):
            readouts["damage"] = design.damage(steer, metric)
        if exhibit:
            readouts["exhibit"] = Exhibit(metric)
        return readouts

    def _collateral(self, name: str, arms: list[Arm], half: int) -> None:
        steer = self.study.steer
        if design.on_reference(steer):
            damage = design.damage(design.for_reference(steer), self.study.metric)
            self.session.measure(name, self.stored.neutral(half), arms, {"damage": damage})
