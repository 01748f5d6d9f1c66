"""The phases of an audit, in order."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from defeater.backends.interface import UNSTEERED, Arm, Readout, Score
from defeater.protocols.audit.bank import Walk, control_arm
from defeater.protocols.audit.stored import Claim, Stored
from defeater.protocols.audit.suggestion import suggest_labels
from defeater.protocols.common import design
from defeater.protocols.common.arms import Unit, planted_rows
from defeater.protocols.common.choices import POSITIVE_DOSES, dose_arm
from defeater.protocols.common.design import REFERENCE_SEEDS
from defeater.protocols.common.loading import record_load_check, study_sae
from defeater.protocols.common.positive import positive_direction
from defeater.protocols.running.session import Session
from defeater.record.measurement import Measurement
from defeater.record.record import Seal, Step
from defeater.study.base import HELD_OUT
from defeater.study.item import Item
from defeater.study.positions import surveyed
from defeater.study.steering import Steer

Push = tuple[str, np.ndarray, float]  # an arm's name, direction and dose


def conduct(session: Session) -> None:
    run = _prepare(session)
    run.calibrate()
    run.test(session.record.seal(run.stored.choices()))


def _prepare(session: Session) -> "Run":
    record, stored = session.record, Stored(session.record)
    study = stored.study
    declared, seeds, whole = str(study.labels.site), study.steer.seeds or (), surveyed(study.steer.positions)
    session.bench.expecting(record.size(HELD_OUT) * len(seeds) * (study.controls.count or 0))

    sae = study_sae(session, declared, whole)
    load = record_load_check(session, sae, declared, study.steer, study.rule)
    site = stored.site()

    def survey() -> Step:
        from defeater.backends.survey import Survey, rounding_error

        reference = Survey(session.backend, record.items("reference"), seeds[:REFERENCE_SEEDS], whole)
        sample, push = reference.sample(site, load["medians"][site]), load["norm"] * planted_rows((sae.d_in,), 0)
        rounding = [rounding_error(sample, dose * push, session.backend.dtype) for dose in study.steer.doses or ()]
        return {"density": reference.density(sae, site, load["medians"][site]), "rounding": rounding}

    record.step("survey", survey)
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

    def calibrate(self) -> None:
        items, dosed = self.session.record.items("calibration"), self.stored.dosed()
        features = [
            (dose_arm(f"feature:{claim.id}", dose), self.directions[claim.label.latent], dose)
            for claim in dosed
            for dose in self.stored.study.steer.doses or ()
        ]
        self._score_with_collateral("doses", items, features, [], dosed, half=0)
        self.stored.dose()
        for number, lot in self.stored.lots():
            positives = self._positives(number, lot)
            pushes = [
                (dose_arm(f"positive:{c.id}", dose), positives[c.id], dose) for c in lot for dose in POSITIVE_DOSES
            ]
            self._score(f"calibration-{number}", items, [UNSTEERED, *self._arms(pushes)], lot)

    def test(self, seal: Seal) -> None:
        items, dose, positive_doses = (
            self.session.record.held_out(seal),
            seal.choices["dose"],
            seal.choices["positive_doses"],
        )
        fake = planted_rows(self.directions.shape[1:], self.stored.study.controls.planted_seed)
        for number, lot in self.stored.lots():
            positives = self._positives(number, lot)
            features = [(f"feature:{claim.id}", self.directions[claim.label.latent], dose) for claim in lot]
            others = [(f"reverse:{claim.id}", self.directions[claim.label.latent], -dose) for claim in lot]
            others += [(f"positive:{claim.id}", positives[claim.id], positive_doses[claim.id]) for claim in lot]
            others += [("planted", fake, dose), ("zero", fake, 0.0)]
            self._score_with_collateral(f"test-{number}", items, features, others, lot, half=1)

        def controls(name: str, latents: list[int], claims: list[Claim]) -> Measurement:
            pushes = [(control_arm(latent), self.directions[latent], dose) for latent in latents]
            return self._score(name, items, self._arms(pushes), claims)

        Walk(self.stored, items).finish(controls)

    def _score_with_collateral(
        self, name: str, items: list[Item], features: list[Push], others: list[Push], claims: list[Claim], half: int
    ) -> None:
        steer = self.stored.study.steer
        neutral, arms = design.for_reference(steer), [UNSTEERED, *self._arms(features + others)]
        damage: dict[str, Readout] = {"damage": design.damage(neutral, claims[0].metric)}
        self._score(name, items, arms, claims, **({} if design.on_reference(steer) else damage))
        if design.on_reference(steer):
            arms = [UNSTEERED, *self._arms(features, neutral)]
            self.session.measure(f"{name}-collateral", self.stored.neutral(half), arms, damage)

    def _score(
        self, name: str, items: list[Item], arms: list[Arm], claims: list[Claim], **more: Readout
    ) -> Measurement:
        readouts = {claim.id: Score(claim.metric) for claim in claims} | more
        return self.session.measure(name, items, arms, readouts, self.stored.study.steer.seeds or ())

    def _arms(self, pushes: list[Push], edit: Steer | None = None) -> list[Arm]:
        steer = edit or self.stored.study.steer
        # A positive control has no direction where the score does not depend on the site, and is then to fail.
        return [
            Unit(self.site, self.norm, row[None], np.ones(1)).arm(name, steer, dose) if row.any() else Arm(name)
            for name, row, dose in pushes
        ]

    def _positives(self, number: int, lot: list[Claim]) -> Step:
        study, record = self.stored.study, self.session.record
        find = partial(positive_direction, self.session, record.items("calibration"), self.site, study.steer)
        return record.step(
            f"positive-{number}", lambda: {c.id: find(study.controls_of(c.label), c.metric) for c in lot}
        )
