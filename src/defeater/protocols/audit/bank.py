"""The walk through the bank of controls, which run, verify and export all take.

One forward pass of a control is scored for every label that needs it, and a label drops out once its verdict is
fixed. Only each control's mean is kept, so memory does not grow with the cells on record.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from defeater.errors import ChangedError
from defeater.protocols.audit.stored import Claim, Stored
from defeater.record.journal import RESTORE
from defeater.record.measurement import Measurement, read_measurement
from defeater.record.record import Record
from defeater.rules.bounds import by_unit
from defeater.rules.effects import Effects, MeasuredArm
from defeater.rules.steering import is_settled
from defeater.study.item import Item

_CONTROLS_A_LOT = {"language": 64, "diffusion": 8}

# Gives the step of that name, in which these latents are scored for these claims.
Measure = Callable[[str, list[int], list[Claim]], Measurement]


def control_arm(latent: int) -> str:
    return f"control-{latent}"


@dataclass
class Tally:
    """One claim, as far as it has been measured."""

    claim: Claim
    effects: Effects
    unsteered: np.ndarray  # [item, seed]
    waiting: np.ndarray  # places in the bank

    @np.errstate(invalid="ignore", over="ignore")
    def take(self, lot: np.ndarray, measured: Measurement) -> list[MeasuredArm]:
        """Count its own controls among the `lot` of places, and return them."""
        rows = np.flatnonzero(np.isin(lot, self.waiting))
        values = measured.values[self.claim.id][rows].astype(np.float64) - self.unsteered
        like = self.effects.feature.effect
        arms = [
            MeasuredArm(measured.arms[row], "control", replace(like, values=cells))
            for row, cells in zip(rows, values, strict=True)
        ]
        means = by_unit(values.mean(axis=2).T, like.groups).mean(axis=0)
        # A control that is not finite is kept whole, so that the verdict can name the item.
        faulty = [arm for arm, mean in zip(arms, means, strict=True) if not np.isfinite(mean)]
        means = np.concatenate([self.effects.control_means, means[np.isfinite(means)]])
        self.effects = replace(self.effects, arms=[*self.effects.arms, *faulty], control_means=means)
        self.waiting = self.waiting[len(rows) :]
        return arms


class Walk:
    def __init__(self, stored: Stored, items: list[Item]) -> None:
        self._stored = stored
        self.tallies = [
            Tally(claim, effects, unsteered, np.asarray(claim.controls))
            for claim, effects, unsteered in stored.own_arms(items)
        ]
        self.measured = 0  # controls

    def steps(self, measure: Measure) -> Iterator[tuple[Claim, list[MeasuredArm]]]:
        """Go through the bank in sealed order, yielding each claim's controls as they come."""
        study, bank = self._stored.study, self._stored.bank
        size, unsettled = _CONTROLS_A_LOT[study.model.kind], self.tallies
        for number in count(1):
            unsettled = [
                tally
                for tally in unsettled
                if len(tally.waiting) and not (study.controls.curtail and is_settled(tally.effects, study.rule))
            ]
            if not unsettled:
                return
            lot = np.unique(np.concatenate([tally.waiting[:size] for tally in unsettled]))[:size]
            served = [tally for tally in unsettled if tally.waiting[0] <= lot[-1]]
            measured = measure(f"bank-{number}", [bank[place] for place in lot], [tally.claim for tally in served])
            self.measured += len(lot)
            for tally in served:
                yield tally.claim, tally.take(lot, measured)

    def finish(self, measure: Measure) -> None:
        for _ in self.steps(measure):
            pass


def recorded(record: Record, name: str, latents: list[int], claims: list[Claim]) -> Measurement:
    measured = read_measurement(record, name)
    if measured.arms != list(map(control_arm, latents)) or list(measured.values) != [claim.id for claim in claims]:
        raise ChangedError(f"the controls of {name!r} are not those that the protocol gives", RESTORE, record.folder)
    return measured
