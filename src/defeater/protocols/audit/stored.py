"""An audit's record, read as choices and claims. No model is needed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from defeater.protocols.steering import choices, design
from defeater.protocols.steering.stored import POSITIVE_DOSES
from defeater.record.measurement import read_measurement
from defeater.record.record import Record
from defeater.rules.controls import draw_bank
from defeater.rules.effects import Effects, MeasuredArm
from defeater.rules.verdict import Finding, Outcome, Result
from defeater.study.audit import AuditStudy
from defeater.study.item import Item
from defeater.study.labels import Label
from defeater.study.model import Metric

# Every arm of a lot is scored for every label in it, so a lot is small. A larger one reads the prompts less often.
_LABELS_A_LOT = 16


@dataclass(frozen=True)
class Claim:
    id: str
    label: Label
    metric: Metric
    controls: np.ndarray | None  # places in the bank; None if too few latents are live


@dataclass(frozen=True)
class Stored:
    """Each choice raises `Halt` where the protocol stops."""

    record: Record

    @property
    def study(self) -> AuditStudy:
        return cast(AuditStudy, self.record.study)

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
        labels, controls, density = self.labels, self.study.controls, self.record.read("density")["density"]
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

    def choices(self) -> dict[str, Any]:
        """All that the seal holds."""
        site, items, positive = self.site(), self.record.items("calibration"), {}
        for number, lot in self.lots():
            scored = read_measurement(self.record, f"calibration-{number}")
            for claim in lot:
                arms = {dose: choices.dose_arm(f"positive:{claim.id}", dose) for dose in POSITIVE_DOSES}
                effects = {dose: choices.rise(scored, claim.id, arm, items) for dose, arm in arms.items()}
                positive[claim.id] = choices.best_dose(effects, f"positive control of {claim.id}")
        labels = [[label.latent, label.label] for label in self.labels]
        return {"site": site, "labels": labels, "bank": self.bank, "positive_doses": positive}

    def own_arms(self, items: list[Item]) -> Iterator[tuple[Claim, Effects, np.ndarray]]:
        """Each claim's held-out effects but for its controls, and its unsteered scores."""
        elsewhere = design.on_reference(self.study.steer)
        neutral = self.record.items("reference") if elsewhere else items
        for number, lot in self.lots():
            scored = read_measurement(self.record, f"test-{number}")
            harmed = read_measurement(self.record, f"collateral-{number}") if elsewhere else scored
            for claim in lot:
                own = {role: f"{role}:{claim.id}" for role in ("feature", "reverse", "positive")}
                names: dict[Any, str] = own | {"planted": "planted", "zero": "zero"}
                collateral = {"feature": choices.rise(harmed, "damage", own["feature"], neutral)}
                arms = [
                    MeasuredArm(role, role, choices.rise(scored, claim.id, name, items), collateral.get(role))
                    for role, name in names.items()
                ]
                yield claim, Effects(arms, self.study.controls.count), scored.of(claim.id, "unsteered").copy()
