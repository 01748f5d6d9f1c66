"""A chord study's record as the evidence that the gates read. No model or SAE is opened."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast, get_args

import numpy as np

from defeater.protocols.chord.arms import edge_arm, node_arm
from defeater.protocols.chord.claim import claim, model_names
from defeater.protocols.chord.discovery import Candidate, Repeat
from defeater.protocols.chord.family import is_wider
from defeater.protocols.chord.readouts import place, signed_doses
from defeater.protocols.chord.stored import Stored, answer_mass, towards_answer
from defeater.protocols.common.choices import dose_arm, rise
from defeater.protocols.common.design import reference_halves
from defeater.record.measurement import Measurement, read_measurement
from defeater.rules.effects import Effects, MeasuredArm, Role
from defeater.rules.gates import evidence as gates
from defeater.rules.gates.convergence import FACETS
from defeater.rules.gates.judge import next_grain
from defeater.study.chord.items import cell, figures, flags, irrelevant, opposed
from defeater.study.chord.schema import GrainSpec, Indicator
from defeater.study.item import Item

_POSITIONS = {"before": "the token before the cue", "at": "the cue", "after": "the unit's position"}
_NAMED_LATENTS = 6


def climb(stored: Stored, measure: Callable[[int], None] = lambda _: None) -> tuple[gates.Evidence, list[int]]:
    """The evidence of just those grains that the frozen conditions reach, and their numbers."""
    reached: list[int] = []
    while (number := next_grain(found := evidence(stored, reached))) is not None:
        measure(number)
        reached.append(number)
    return found, reached


def evidence(stored: Stored, measured: Collection[int] = (), not_run: str = "") -> gates.Evidence:
    """With the measurements of the grains listed. `not_run` says why no grain could be tested."""
    record, study = stored.record, stored.study
    plans = [{"not_run": not_run}] * len(study.grains)
    if record.has("units") and not not_run:
        plans = (record.sealed().choices if record.has("seal") else stored.choices())["grains"]
    attempts = [
        Measured(stored, number, plan).attempt()
        if number in measured
        else gates.Attempt(grain.kind, grain.after, not_run=plan.get("not_run", ""))
        for number, (grain, plan) in enumerate(zip(study.grains, plans, strict=True))
    ]
    return gates.Evidence(claim(record), stored.behaviour(), attempts, study.thresholds, study.seed)


@dataclass(frozen=True)
class Measured:
    """One grain on the held-out items."""

    stored: Stored
    number: int
    plan: Mapping[str, Any]

    @property
    def grain(self) -> GrainSpec:
        return self.stored.study.grains[self.number]

    @property
    def candidate(self) -> Candidate:
        return cast(Candidate, self.stored.discovery.candidates[self.number])

    @cached_property
    def items(self) -> list[Item]:
        return self.stored.record.held_out(self.stored.record.sealed())

    @cached_property
    def neutral(self) -> list[Item]:
        return reference_halves(self.stored.record.items("reference"))[1]

    @cached_property
    def groups(self) -> list[str | None]:
        return [item.group for item in self.items]

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        return self.stored.record.read(f"grain-{self.number + 1}-scores")

    @cached_property
    def steered(self) -> list[Measurement]:
        """By model."""
        return [self._read(f"steering-{model}") for model in range(len(self.stored.study.models()))]

    @cached_property
    def graded(self) -> Measurement:
        return self._read("graded")

    @cached_property
    def harmed(self) -> Measurement:
        return self._read("collateral")

    @cached_property
    def indicators(self) -> dict[str, np.ndarray]:
        return {one.name: one.sign * self._indicator(one) for one in self.stored.study.indicators}

    def attempt(self) -> gates.Attempt:
        latents, score = self.candidate.unit.latents, self.scores[node_arm(0, 0)]
        listed = ", ".join(map(str, latents[:_NAMED_LATENTS]))
        more = f" and {len(latents) - _NAMED_LATENTS} more" * (len(latents) > _NAMED_LATENTS)
        unit = f"rank {self.grain.rank}, from latents {listed}{more}" if len(latents) > 1 else f"latent {listed}"
        return gates.Attempt(
            self.grain.kind,
            self.grain.after,
            f"{unit} at {self.stored.study.unit.site}",
            self._convergence(score),
            self._discrimination(score),
            self._intervention(),
            self._invariance(),
        )

    def effect(self, measured: Measurement, arm: str) -> np.ndarray:
        return rise(measured, "score", arm, self.items).values[:, 0]

    def _read(self, name: str) -> Measurement:
        return read_measurement(self.stored.record, f"grain-{self.number + 1}-{name}")

    def _unsteered(self) -> np.ndarray:
        return self.steered[0].of("score", "unsteered")[:, 0].astype(np.float64)

    def _indicator(self, indicator: Indicator) -> np.ndarray:
        match indicator.kind:
            case "label" | "column":
                return figures(self.items, indicator.column or "level")
            case "behaviour":
                return self._unsteered()
            case "patch":
                return -self.effect(read_measurement(self.stored.record, "cue"), "patch")
            case "probe":
                seen = read_measurement(self.stored.record, "test-0").of(place(str(indicator.site)), "unsteered")
                return seen[:, 0, 0] @ np.array(self.stored.discovery.probe)

    def _convergence(self, score: np.ndarray) -> gates.Convergence:
        relevant = list(irrelevant(self.items))
        mentions = gates.Mentions(
            np.concatenate([score[relevant], self.scores["irrelevant"]]),
            np.repeat([True, False], len(relevant)),
            [self.groups[index] for index in relevant] * 2,
        )
        return gates.Convergence(score, self.indicators, facets(self.items), mentions, self.groups)

    def _discrimination(self, score: np.ndarray) -> gates.Discrimination:
        rivals = []
        for rival in self.stored.study.rivals:
            found = self.candidate.rivals[rival.column]
            rivals.append(
                gates.Rival(
                    rival.name,
                    flags(self.items, rival.column).astype(np.float64),
                    opposed(self.items, rival.column),
                    float(found.direction @ self.candidate.unit.direction) if found else None,
                    self.effect(self.steered[0], f"rival-{rival.column}") if found else None,
                )
            )
        return gates.Discrimination(
            score, self.indicators, rivals, self.effect(self.steered[0], "feature"), self.groups
        )

    def _intervention(self) -> gates.Intervention:
        study, steered, graded, sign = self.stored.study, self.steered[0], self.graded, towards_answer(self.items)
        arms = [
            MeasuredArm(
                arm,
                cast(Role, role),
                rise(steered, "score", arm, self.items),
                rise(self.harmed, "damage", arm, self.neutral) if arm in self.harmed.arms else None,
            )
            for arm in steered.arms
            if (role := arm.partition("-")[0]) in get_args(Role)
        ]
        patches = [
            gates.Patch(_POSITIONS[timing], timing, -sign * self.effect(graded, f"patch-{timing}"), timing == "after")
            for timing in study.unit.course
        ]
        lost = -sign * self.effect(graded, "ablation")
        # Putting back what was just removed would prove nothing. The twin's value must bring the twin's answer.
        restored = patches[-1].effect - lost
        names = [dose_arm("dose", dose) for dose in signed_doses(study)]
        doses = gates.Doses(
            signed_doses(study),
            self.plan["dose"],
            np.array([self.effect(graded, name) for name in names]),
            np.array([rise(self.harmed, "damage", name, self.neutral).values[:, 0] for name in names]),
            np.array([answer_mass(graded, name) for name in names]),
            self.scores["error_gains"],
        )
        baselines = {name: self.effect(steered, f"baseline-{name}") for name in self.stored.discovery.baselines}
        return gates.Intervention(
            self._unsteered(),
            Effects(arms, study.steer.controls),
            gates.Ablation(lost, restored),
            patches,
            doses,
            baselines,
            self.groups,
        )

    def _invariance(self) -> gates.Invariance:
        parent = self.scores[f"{node_arm(0, 0)}-active"][0] if self.grain.kind == "hierarchy" else None
        return gates.Invariance([self._replicate(repeat) for repeat in self.candidate.repeats], parent, self.groups)

    def _replicate(self, repeat: Repeat) -> gates.Replicate:
        """Where nothing was found, nothing scores and nothing acts."""
        family, grain, nothing = self.stored.discovery.family, self.grain, np.zeros(len(self.items))
        member, unit = family[repeat.member], repeat.nodes[0]
        steered = self.steered[member.model]

        def effect(arm: str, otherwise: np.ndarray = nothing) -> np.ndarray:
            return self.effect(steered, arm) if arm in steered.arms else otherwise

        names = [node_arm(repeat.member, node) for node in range(len(repeat.nodes))]
        nodes = [gates.Node(self.scores.get(name, nothing), effect(name)) for name in names]
        edges = {
            f"{up} to {down}": gates.Edge(
                nodes[up].effect, effect(edge_arm(repeat.member, (up, down)), nodes[up].effect)
            )
            for up, down in grain.edges
        }
        children = None
        if grain.kind == "hierarchy" and is_wider(member, family[0]):
            children = self.scores.get(f"{names[0]}-active", np.zeros((0, len(nothing)), bool))
        return gates.Replicate(
            member.seed,
            member.width,
            member.site,
            nodes[0].score,
            nodes[0].effect,
            np.array(unit.basis) if unit else np.zeros((1, len(self.candidate.unit.direction))),
            model_names(self.stored.study)[member.model - 1] if member.model else "",
            {str(number): node for number, node in enumerate(nodes) if grain.edges},
            edges,
            children,
        )


def facets(items: Sequence[Item]) -> dict[str, list[str]]:
    return {facet: [cell(item, facet) for item in items] for facet in FACETS}
