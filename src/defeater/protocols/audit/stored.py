"""An audit's record, read as choices and claims. No model is needed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from defeater.protocols.common import choices
from defeater.protocols.common.stored import Steered
from defeater.record.measurement import read_measurement
from defeater.rules.controls import draw_bank
from defeater.rules.effects import Cells, Effects, MeasuredArm
from defeater.rules.verdict import Finding, Outcome, Result
from defeater.study.audit import AuditStudy
from defeater.study.item import Item
from defeater.study.labels import Label
from defeater.study.model import Metric

# Every arm of a lot is scored for every label in it, so a lot is small. A larger one reads the prompts less often.
_LABELS_A_LOT = 16
_DOSED_LABELS = 8


@dataclass(frozen=True)
class Claim:
    id: str
    label: Label
    metric: Metric
    controls: np.ndarray | None  # places in the bank; None if too few latents are live


class Stored(Steered[AuditStudy]):
    def site(self) -> str:
        return choices.checked_site(self.record.read("load"), str(self.study.labels.site))

    @cached_property
    def labels(self) -> Sequence[Label]:
        if self.study.labels.suggest is None:
            return self.study.labels.table
        if not (rows := self.record.read("labels")["labels"]):
            finding = Finding("labels", "suggested labels", Result.REFUTED, 0, 1, needs=">= 1")
            raise choices.Halt(Outcome.NOT_RUN, "No latent's top examples agree on a few words.", finding)
        return [Label(latent=row["latent"], label=row["label"]) for row in rows]

    @cached_property
    def _drawn(self) -> tuple[list[int], list[Claim]]:
        labels, controls, density = self.labels, self.study.controls, self.record.read("survey")["density"]
        assert controls.count
        # Stops the audit where a steering study would stop: for activations that are not finite, or too few live ones.
        choices.matched_controls(density, [int(np.argmin(density))], controls.count, controls.seed)
        metrics = [self.study.metric_of(label) for label in labels]
        # Latents that are claimed for one metric are not each other's controls.
        claimed: dict[Metric, set[int]] = defaultdict(set)
        for label, metric in zip(labels, metrics, strict=True):
            claimed[metric].add(label.latent)
        latents = [label.latent for label in labels]
        bank, places = draw_bank(density, latents, [claimed[m] for m in metrics], controls.count, controls.seed)
        seen: Counter[int] = Counter()
        claims = []
        for label, metric, own in zip(labels, metrics, places, strict=True):
            seen[label.latent] += 1
            suffix = f"-{seen[label.latent]}" if seen[label.latent] > 1 else ""
            claims.append(Claim(f"latent-{label.latent}{suffix}", label, metric, own))
        return bank, claims

    @property
    def bank(self) -> list[int]:
        return self._drawn[0]

    @property
    def claims(self) -> list[Claim]:
        return self._drawn[1]

    def lots(self) -> Iterator[tuple[int, list[Claim]]]:
        """The claims that can be tested, numbered a lot at a time."""
        testable = [claim for claim in self.claims if claim.controls is not None]
        for number, start in enumerate(range(0, len(testable), _LABELS_A_LOT), 1):
            yield number, testable[start : start + _LABELS_A_LOT]

    def dosed(self) -> list[Claim]:
        """The claims on which the dose is chosen, spread evenly through the table."""
        return self.claims[:: -(-len(self.claims) // _DOSED_LABELS)]

    def dose(self) -> float:
        """As a steering study chooses it, from those claims' mean effect and the collateral that a quarter exceed."""
        study, items, claims = self.study, self.record.items("calibration"), self.dosed()
        doses, scored = study.steer.doses or (), read_measurement(self.record, "doses")
        harm = self.collateral("doses", 0, scored, items)
        effects: dict[float, Cells] = {}
        collateral: dict[float, Cells] = {}
        for dose in doses:
            arms = {claim.id: choices.dose_arm(f"feature:{claim.id}", dose) for claim in claims}
            rises = [choices.rise(scored, id, arm, items) for id, arm in arms.items()]
            effects[dose] = replace(rises[0], values=np.mean([cells.values for cells in rises], axis=0))
            harms = [harm(arm) for arm in arms.values()]
            collateral[dose] = harms[np.argsort([cells.values.mean() for cells in harms])[-1 - len(harms) // 4]]
        rounding = dict(zip(doses, self.record.read("survey")["rounding"], strict=True))
        return choices.sealed_dose(effects, collateral, rounding, study.rule)

    def choices(self) -> dict[str, Any]:
        site, dose, items = self.site(), self.dose(), self.record.items("calibration")
        positive: dict[str, float] = {}
        for number, lot in self.lots():
            scored = read_measurement(self.record, f"calibration-{number}")
            positive |= {claim.id: choices.positive_dose(scored, items, claim.id) for claim in lot}
        labels = [[label.latent, label.label] for label in self.labels]
        return {"site": site, "labels": labels, "bank": self.bank, "dose": dose, "positive_doses": positive}

    def own_arms(self, items: list[Item]) -> Iterator[tuple[Claim, Effects, np.ndarray]]:
        """Each claim's held-out effects but for its controls, and its unsteered scores."""
        for number, lot in self.lots():
            scored = read_measurement(self.record, f"test-{number}")
            harm = self.collateral(f"test-{number}", 1, scored, items)
            for claim in lot:
                own = {role: f"{role}:{claim.id}" for role in ("feature", "reverse", "positive")}
                names: dict[Any, str] = own | {"planted": "planted", "zero": "zero"}
                collateral = {"feature": harm(own["feature"])}
                arms = [
                    MeasuredArm(role, role, choices.rise(scored, claim.id, name, items), collateral.get(role))
                    for role, name in names.items()
                ]
                yield claim, Effects(arms, self.study.controls.count), scored.of(claim.id, "unsteered").copy()
