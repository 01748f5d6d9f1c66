"""The phases of an audit, in order."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from defeater.backends.interface import UNSTEERED, Arm, Readout, Score
from defeater.protocols.audit.bank import Walk, control_arm
from defeater.protocols.audit.stored import Claim, Stored
from defeater.protocols.audit.suggestion import suggest_labels
from defeater.protocols.session import Session
from defeater.protocols.steering import design, groundwork
from defeater.protocols.steering.arms import Unit, planted_rows
from defeater.protocols.steering.choices import Halt, dose_arm
from defeater.protocols.steering.stored import POSITIVE_DOSES
from defeater.record.measurement import Measurement
from defeater.record.record import Seal, Step
from defeater.study.base import HELD_OUT
from defeater.study.item import Item
from defeater.study.steering import Steer


def conduct(session: Session) -> None:
    with suppress(Halt):  # the judge meets the same halt, and reports it
        run = _prepare(session)
        for number, lot in run.stored.lots():
            run.calibrate(number, lot)
        run.test(session.record.seal(run.stored.choices()))


def _prepare(session: Session) -> "Run":
    record, stored = session.record, Stored(session.record)
    study, items = stored.study, record.items("calibration")
    declared, seeds = str(study.labels.site), study.steer.seeds or ()
    session.bench.expecting(record.size(HELD_OUT) * len(seeds) * (study.controls.count or 0))

    sae = groundwork.study_sae(session, declared)
    load = record.step("load", lambda: groundwork.load_check(session.backend, sae, declared, items, seeds, study.rule))
    site = stored.site()

    def density() -> Step:
        from defeater.backends.survey import Survey

        survey = Survey(session.backend, record.items("reference"), seeds[: groundwork.REFERENCE_SEEDS])
        return {"density": survey.density(sae, site, load["medians"][site])}

    record.step("density", density)
    if suggest := study.labels.suggest:
        record.step("labels", lambda: {"labels": suggest_labels(session, sae, site, suggest)})
    return Run(session, stored, site, load["norm"], sae.directions.numpy())


@dataclass(frozen=True)
class Run:
    session: Session
    stored: Stored
    site: str
    norm: float
    directions: np.ndarray  # [width, d]

    def calibrate(self, number: int, lot: list[Claim]) -> None:
        """Only the positive controls have a dose to choose."""
        positives = self._positives(number, lot)
        arms = [
            self._arm(dose_arm(f"positive:{claim.id}", dose), positives[claim.id], dose)
            for claim in lot
            for dose in POSITIVE_DOSES
        ]
        self._score(f"calibration-{number}", self.session.record.items("calibration"), [UNSTEERED, *arms], lot)

    def test(self, seal: Seal) -> None:
        study, record = self.stored.study, self.session.record
        items, steer = record.held_out(seal), study.steer
        fake = planted_rows(self.directions.shape[1:], study.controls.planted_seed)
        common = [self._arm("planted", fake), self._arm("zero", fake, 0.0)]

        def pushes(role: str, lot: list[Claim], sign: float, edit: Steer) -> list[Arm]:
            return [self._arm(f"{role}:{c.id}", self.directions[c.label.latent], sign * self._dose, edit) for c in lot]

        for number, lot in self.stored.lots():
            positives, doses = self._positives(number, lot), seal.choices["positive_doses"]
            arms = [UNSTEERED, *pushes("feature", lot, 1, steer), *pushes("reverse", lot, -1, steer), *common]
            arms += [self._arm(f"positive:{claim.id}", positives[claim.id], doses[claim.id]) for claim in lot]
            neutral = design.for_reference(steer)
            damage: dict[str, Readout] = {"damage": design.damage(neutral, lot[0].metric)}
            self._score(f"test-{number}", items, arms, lot, **({} if design.on_reference(steer) else damage))
            if design.on_reference(steer):
                arms = [UNSTEERED, *pushes("feature", lot, 1, neutral)]
                self.session.measure(f"collateral-{number}", record.items("reference"), arms, damage)
        Walk(self.stored, items).finish(partial(self._controls, items))

    def _controls(self, items: list[Item], name: str, latents: list[int], claims: list[Claim]) -> Measurement:
        arms = [self._arm(control_arm(latent), self.directions[latent]) for latent in latents]
        return self._score(name, items, arms, claims)

    def _score(
        self, name: str, items: list[Item], arms: list[Arm], claims: list[Claim], **more: Readout
    ) -> Measurement:
        readouts = {claim.id: Score(claim.metric) for claim in claims} | more
        return self.session.measure(name, items, arms, readouts, self.stored.study.steer.seeds or ())

    @property
    def _dose(self) -> float:
        return (self.stored.study.steer.doses or ())[0]

    def _arm(self, name: str, direction: np.ndarray, dose: float | None = None, edit: Steer | None = None) -> Arm:
        # A positive control has no direction where the score does not depend on the site, and is then to fail.
        if not direction.any():
            return Arm(name)
        unit = Unit(self.site, self.norm, direction[None], np.ones(1))
        return unit.arm(name, edit or self.stored.study.steer, self._dose if dose is None else dose)

    def _positives(self, number: int, lot: list[Claim]) -> Step:
        study, record = self.stored.study, self.session.record
        find = partial(groundwork.positive_direction, self.session, record.items("calibration"), self.site, study.steer)
        return record.step(
            f"positive-{number}", lambda: {c.id: find(study.controls_of(c.label), c.metric) for c in lot}
        )
