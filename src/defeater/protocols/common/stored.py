"""What a steering study and an audit read alike from their records. No model is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

from defeater.protocols.common import design
from defeater.protocols.common.choices import rise
from defeater.record.measurement import Measurement, read_measurement
from defeater.record.record import Record
from defeater.rules.effects import Cells
from defeater.rules.steering import identify
from defeater.rules.verdict import Halt, Verdict
from defeater.study.audit import AuditStudy
from defeater.study.item import Item
from defeater.study.steering import SteeringStudy

S = TypeVar("S", SteeringStudy, AuditStudy)


@dataclass(frozen=True)
class Steered(ABC, Generic[S]):
    """Each choice raises `Halt` where the protocol stops."""

    record: Record

    @property
    def study(self) -> S:
        return cast(S, self.record.study)

    @abstractmethod
    def choices(self) -> dict[str, Any]:
        """All that the seal holds."""

    def halted(self) -> Verdict | None:
        """The verdict of a run that stopped before its seal. For any other, the seal is checked."""
        try:
            self.record.refuse_other_seal(self.choices())
        except Halt as halt:
            return replace(halt.verdict, details=identify(self.study.rule))
        return None

    def neutral(self, half: int) -> list[Item]:
        """The reference items that admit a dose (0) or that judge it (1)."""
        return design.reference_halves(self.record.items("reference"), self.study.rule.name)[half]

    def collateral(self, name: str, half: int, scored: Measurement, items: list[Item]) -> Callable[[str], Cells]:
        """By arm: from the step `name` on the reference items, or else from the scored outputs themselves."""
        if design.on_reference(self.study.steer):
            scored, items = read_measurement(self.record, f"{name}-collateral"), self.neutral(half)
        return partial(rise, scored, "damage", items=items)
