"""The arms of a chord study. The unit, its rivals, its replicates and every control are steered by the same code."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from defeater.backends.interface import Arm
from defeater.protocols.chord.discovery import Candidate, Discovery
from defeater.protocols.chord.readouts import on_task
from defeater.protocols.chord.units import Found, Handle
from defeater.protocols.common.arms import Unit, planted_rows
from defeater.protocols.common.choices import dose_arm
from defeater.study.chord import ChordStudy
from defeater.study.chord.items import twins
from defeater.study.chord.schema import GrainSpec, Timing
from defeater.study.steering import Steer

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

Unsteered = Callable[[int, Timing], np.ndarray]  # the held-out activations `[item, d]` that a member reads


def node_arm(member: int, node: int) -> str:
    return f"replicate-{member}-node-{node}"


def edge_arm(member: int, edge: tuple[int, int]) -> str:
    return f"{node_arm(member, edge[0])}-holding-{edge[1]}"


@dataclass(frozen=True)
class Arms:
    study: ChordStudy
    discovery: Discovery
    saes: "Sequence[Dictionary]"
    positive: np.ndarray

    def handle(self, found: Found) -> Handle:
        return self.discovery.handle(found, self.saes)

    def push(self, name: str, found: Found, dose: float) -> Arm:
        return self.handle(found).steerable.arm(name, on_task(self.study), dose)

    def along(self, name: str, direction: Sequence[float] | np.ndarray, dose: float) -> Arm:
        unit = Unit(self.study.unit.site, self.discovery.norms[0], np.array([direction]), np.ones(1))
        return unit.arm(name, on_task(self.study), dose)

    def curve(self, name: str, found: Found, steer: Steer, doses: Iterable[float]) -> list[Arm]:
        unit = self.handle(found).steerable
        return [unit.arm(dose_arm(name, dose), steer, dose) for dose in doses]

    def judged(self, found: Found, steer: Steer, dose: float) -> list[Arm]:
        """The two arms that the strict rule judges, and whose collateral it reads."""
        unit = self.handle(found).steerable
        fake = planted_rows(unit.rows.shape, self.study.seed)
        return [unit.arm("feature", steer, dose), unit.arm("planted", steer, dose, fake)]

    def steering(self, candidate: Candidate, plan: Mapping[str, Any], positive_dose: float) -> Iterator[Arm]:
        """The arms of the strict rule, the baselines and the rivals."""
        steer, dose, unit = on_task(self.study), plan["dose"], self.handle(candidate.unit).steerable
        yield from self.judged(candidate.unit, steer, dose)
        yield unit.arm("reverse", steer, dose, strength=-1.0)
        yield unit.arm("zero", steer, dose, strength=0.0)
        yield self.along("positive", self.positive, positive_dose)
        for number, latents in enumerate(plan["controls"], 1):
            yield unit.arm(f"control-{number}", steer, dose, self.saes[0].directions[latents].numpy())
        for name, direction in self.discovery.baselines.items():
            yield self.along(f"baseline-{name}", direction, dose)
        for column, rival in candidate.rivals.items():
            if rival:
                yield self.push(f"rival-{column}", rival, dose)

    def replicates(
        self, grain: GrainSpec, candidate: Candidate, model: int, dose: float, unsteered: Unsteered
    ) -> Iterator[Arm]:
        for repeat in candidate.repeats:
            if self.discovery.family[repeat.member].model != model:
                continue
            nodes = {number: node for number, node in enumerate(repeat.nodes) if node}
            pushes = {number: self.push(node_arm(repeat.member, number), node, dose) for number, node in nodes.items()}
            yield from pushes.values()
            for edge in grain.edges:
                if nodes.keys() >= set(edge):
                    held = self.handle(nodes[edge[1]])
                    hold = held.clamp(self.study.unit.position, held.latents(unsteered(held.found.member, "after")))
                    yield Arm(edge_arm(repeat.member, edge), (*pushes[edge[0]].edits, hold))

    def patches(self, found: Found, unsteered: Unsteered) -> Iterator[Arm]:
        """The ablation, and the counterfactual twin's value at each point of the time course."""
        handle, search = self.handle(found), self.study.unit
        yield Arm("ablation", (handle.clamp(search.position, np.array(found.rest)),))
        for timing, position in search.course.items():
            own = handle.latents(unsteered(found.member, timing))
            yield Arm(f"patch-{timing}", (handle.clamp(position, own[twins(len(own))]),))
