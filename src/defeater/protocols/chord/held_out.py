"""The measurements on held-out items."""

from collections.abc import Sequence

import numpy as np

from defeater.backends.interface import UNSTEERED, Arm, Clamp, Score
from defeater.errors import ChangedError
from defeater.protocols.chord.arms import Arms, node_arm
from defeater.protocols.chord.discovery import Candidate
from defeater.protocols.chord.readouts import (
    ANSWERS,
    OUTCOME,
    activations,
    damage,
    on_reference,
    on_task,
    place,
    signed_doses,
)
from defeater.protocols.chord.units import Found
from defeater.protocols.common.design import reference_halves
from defeater.protocols.running.session import Session
from defeater.record.journal import RESTORE
from defeater.record.measurement import Measurement
from defeater.record.record import Seal
from defeater.study.chord.items import irrelevant, twins
from defeater.study.chord.schema import Timing

_TIES = 0.02  # the share of cells in which another machine's rounding may put another latent among the top k


class HeldOut:
    def __init__(self, sessions: Sequence[Session], arms: Arms, seal: Seal) -> None:
        self._sessions, self._arms, self._choices = sessions, arms, seal.choices
        self._study, self._family, self._record = arms.study, arms.discovery.family, sessions[0].record
        self._items = self._record.held_out(seal)
        self._readings: list[Measurement] = []  # by model

    def read(self) -> None:
        """The unsteered activations, once for every SAE and grain, and the indicators that need the model."""
        study, own = self._study, self._sessions[0]
        for model, session in enumerate(self._sessions):
            places: list[tuple[str, Timing]] = [(m.site, "after") for m in self._family if m.model == model]
            if session is own:
                places += [(study.unit.site, timing) for timing in study.unit.course]
                places += [(one.site, "at" if one.kind == "patch" else "after") for one in study.indicators if one.site]
            readouts = {key: readout for where in places for key, readout in activations(study, *where).items()}
            self._readings.append(session.measure(f"test-{model}", self._items, [UNSTEERED], readouts))
        idle = list(irrelevant(self._items).values())
        self._idle = own.measure("irrelevant", idle, [UNSTEERED], activations(study, study.unit.site))

        for site in (str(indicator.site) for indicator in study.indicators if indicator.kind == "patch"):
            cues = _rows(self._readings[0], site, "at")
            patch = Arm("patch", (Clamp(site, study.unit.course["at"], None, cues[twins(len(cues))]),))
            own.measure("cue", self._items, [UNSTEERED, patch], {"score": Score(OUTCOME)})

    def measure(self, number: int) -> None:
        """Every arm of one grain."""
        study, arms, own, name = self._study, self._arms, self._sessions[0], f"grain-{number + 1}"
        candidate, plan = arms.discovery.candidates[number], self._choices["grains"][number]
        assert candidate
        self._derive(f"{name}-scores", self._scores(candidate))

        for model, session in enumerate(self._sessions):
            steered = [*arms.steering(candidate, plan, self._choices["positive_dose"])] if session is own else []
            steered += arms.replicates(study.grains[number], candidate, model, plan["dose"], self._unsteered)
            session.measure(f"{name}-steering-{model}", self._items, [UNSTEERED, *steered], {"score": Score(OUTCOME)})

        # Apart from the many arms above, since the answers' probabilities need the whole vocabulary.
        graded = [UNSTEERED, *arms.curve("dose", candidate.unit, on_task(study), signed_doses(study))]
        graded += arms.patches(candidate.unit, self._unsteered)
        own.measure(f"{name}-graded", self._items, graded, {"score": Score(OUTCOME), "answers": ANSWERS})

        neutral = [UNSTEERED, *arms.judged(candidate.unit, on_reference(study), plan["dose"])]
        neutral += arms.curve("dose", candidate.unit, on_reference(study), signed_doses(study))
        _, judging = reference_halves(self._record.items("reference"))
        own.measure(f"{name}-collateral", judging, neutral, {"damage": damage(study)})

    def _unsteered(self, member: int, timing: Timing) -> np.ndarray:
        return _rows(self._readings[self._family[member].model], self._family[member].site, timing)

    def _scores(self, candidate: Candidate) -> dict[str, np.ndarray]:
        """What the judge needs of the SAEs, which it cannot open."""
        unit, seen = self._arms.handle(candidate.unit), self._unsteered(0, "after")
        scores = {
            "irrelevant": unit.score(_rows(self._idle, unit.site, "after")),
            "error_gains": np.array([unit.error_gain(seen, dose) for dose in signed_doses(self._study)]),
        }
        nodes: dict[str, Found | None] = {
            node_arm(repeat.member, number): node
            for repeat in candidate.repeats
            for number, node in enumerate(repeat.nodes)
        }
        for name, node in nodes.items():
            if node:
                handle, seen = self._arms.handle(node), self._unsteered(node.member, "after")
                scores |= {name: handle.score(seen), f"{name}-active": handle.latents(seen).T > 0}
        return scores

    def _derive(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        """Record them. If they are on record, compare, so that `verify --recompute` reaches the scores too."""
        stored = self._record.step(name, lambda: arrays)
        for key, again in arrays.items():
            if np.mean(~np.isclose(again, stored[key], rtol=1e-2, atol=1e-3, equal_nan=True)) > _TIES:
                cause = f"the stored activations do not give the stored {key!r} of {name!r}"
                raise ChangedError(cause, RESTORE, self._record.folder)


def _rows(reading: Measurement, site: str, timing: Timing) -> np.ndarray:
    return reading.of(place(site, timing), "unsteered")[:, 0, 0]
