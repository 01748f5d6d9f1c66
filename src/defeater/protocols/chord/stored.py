"""A chord study's record up to the seal, read as choices. No model is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from defeater.protocols.chord.discovery import Candidate, Discovery
from defeater.protocols.common import choices
from defeater.protocols.common.choices import dose_arm, rise
from defeater.protocols.common.design import reference_halves
from defeater.record.measurement import Measurement, read_measurement
from defeater.record.record import Record
from defeater.rules.gates.behaviour import does_task
from defeater.rules.gates.doses import undamaged
from defeater.rules.gates.evidence import Behaviour
from defeater.rules.verdict import Halt, Outcome
from defeater.study.chord import ChordStudy
from defeater.study.chord.items import flags, opposed
from defeater.study.item import Item


def towards_answer(items: Sequence[Item]) -> np.ndarray:
    """The sign that turns the outcome, high answer less low, into right answer less wrong."""
    return np.where(flags(items, "level"), 1.0, -1.0)


def answer_mass(measured: Measurement, arm: str) -> float:
    steered, unsteered = (np.exp(measured.of("answers", name)).sum(-1).mean() for name in (arm, "unsteered"))
    return float(steered / unsteered)


@dataclass(frozen=True)
class Stored:
    record: Record

    @property
    def study(self) -> ChordStudy:
        return cast(ChordStudy, self.record.study)

    @cached_property
    def discovery(self) -> Discovery:
        return Discovery.model_validate(self.record.read("units"))

    def behaviour(self) -> Behaviour:
        items = self.record.items("discovery")
        outcome = read_measurement(self.record, "behaviour").of("score", "unsteered")[:, 0]
        against = {rival.name: opposed(items, rival.column) for rival in self.study.rivals}
        return Behaviour(outcome * towards_answer(items), against, [item.group for item in items])

    def does_task(self) -> bool:
        behaviour = self.behaviour()
        return bool(np.isfinite(behaviour.margin).all()) and does_task(behaviour, self.study.thresholds)

    def check_load(self) -> None:
        """Raises `Halt` unless the reference SAE describes its site on the reference text."""
        choices.loaded_site({self.study.unit.site: self.record.read("load")["unexplained"]})

    def choices(self) -> dict[str, Any]:
        """All that the seal holds. Raises `Halt` where a value is not finite."""
        scored, items = read_measurement(self.record, "calibration"), self.record.items("discovery")
        harmed = read_measurement(self.record, "calibration-collateral")
        return {
            "grains": [
                self._plan(f"grain-{number}", candidate, scored, harmed)
                for number, candidate in enumerate(self.discovery.candidates, 1)
            ],
            "positive_dose": choices.positive_dose(scored, items),
        }

    def _plan(self, name: str, candidate: Candidate | None, scored: Measurement, harmed: Measurement) -> dict[str, Any]:
        """One grain's latents, controls and dose, or why it cannot be tested."""
        if candidate is None:
            return {"not_run": "too few latents vary with the variable on the discovery items to make up this unit"}
        study, items, latents = self.study, self.record.items("discovery"), list(candidate.unit.latents)
        try:
            density = self.record.read("load")["density"]
            controls = choices.matched_controls(density, latents, study.steer.controls, study.seed)
        except Halt as halt:
            if halt.verdict.outcome is Outcome.INVALID:
                raise
            return {"not_run": halt.verdict.reason}

        neutral, _ = reference_halves(self.record.items("reference"))
        usable = {}
        for dose, gain, lost in zip(study.steer.doses, candidate.error_gains, candidate.rounding, strict=True):
            arm = dose_arm(name, dose)
            effect, collateral = rise(scored, "score", arm, items), rise(harmed, "damage", arm, neutral).values[:, 0]
            if gain is None or lost is None or not np.isfinite([*effect.values[:, 0], *collateral]).all():
                raise choices.not_finite(f"At dose {dose:g}, a measurement on the discovery items is not finite.")
            if not undamaged(collateral, answer_mass(scored, arm), gain, study.thresholds):
                break  # the doses rise, and one beyond a damaged dose is damaged too
            if lost <= choices.MAX_ROUNDING:
                usable[dose] = effect
        if not usable:
            return {"not_run": "every dose does damage on the discovery items, or is lost to rounding"}
        return {"latents": latents, "controls": controls, "dose": choices.best_dose(usable)}
