"""What a structure study reads, and the choices that it seals. Run and verify both call these."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from defeater.backends.interface import Activations, Arm, Clamp
from defeater.protocols.common.choices import checked_site, not_finite
from defeater.record.measurement import read_measurement
from defeater.record.record import Record
from defeater.rules.verdict import Finding, Halt, Outcome, Result
from defeater.study.chord.items import cell, flags
from defeater.study.item import Item
from defeater.study.structure import StructureStudy


def cells(study: StructureStudy, items: Sequence[Item]) -> list[str]:
    """Each item's combination of task labels."""
    columns = [*(profile.column for profile in study.profiles), *study.items.labels]
    return [", ".join(f"{column} = {cell(item, column).strip()}" for column in columns) for item in items]


def readouts(study: StructureStudy, sites: Sequence[str]) -> dict[str, Activations]:
    """Each profile where it is declared, and for a transition, the second profile where the first is."""
    wanted = {f"profile{n}": Activations(sites[n], profile.position) for n, profile in enumerate(study.profiles)}
    for number, relation in enumerate(study.relations):
        if relation.kind == "transition":
            first, second = study.ends(relation)
            wanted[f"previous{number}"] = Activations(sites[second], study.profiles[first].position)
    return wanted


def loaded_sites(record: Record, study: StructureStudy) -> list[str]:
    return [checked_site(record.read(f"load{n}"), profile.site) for n, profile in enumerate(study.profiles)]


def activations(record: Record, name: str) -> dict[str, np.ndarray]:
    """By readout, `[arm, item, d]`."""
    return {key: values[:, :, 0, 0].astype(np.float64) for key, values in read_measurement(record, name).values.items()}


def discovered(record: Record) -> dict[str, np.ndarray]:
    seen = activations(record, "discovery")
    if not all(np.isfinite(values).all() for values in seen.values()):
        raise not_finite("The activations of the discovery items are not finite.")
    return seen


@dataclass(frozen=True)
class Reader:
    """A profile as it is sealed. Its score is the projection on `direction`, and it is on above the threshold."""

    site: str
    direction: np.ndarray
    threshold: float
    off: float  # the mean score of the discovery items in each state
    on: float

    def state(self, activations: np.ndarray) -> np.ndarray:
        return activations @ self.direction > self.threshold

    def cosine(self, other: "Reader") -> float:
        return float(self.direction @ other.direction) if len(self.direction) == len(other.direction) else 0.0


def readers(record: Record, study: StructureStudy) -> list[Reader]:
    sites, seen, found = loaded_sites(record, study), discovered(record), []
    for n, profile in enumerate(study.profiles):
        direction, variable = record.read(f"unit{n}")["direction"], flags(record.items("discovery"), profile.column)
        score = seen[f"profile{n}"][0] @ direction
        low, high = score[~variable].mean(), score[variable].mean()
        if not low < (threshold := float(low + high) / 2) < high:
            reason = f"No {profile.latents} latents at {sites[n]} go with {profile.name} on the discovery items."
            raise Halt(Outcome.NOT_RUN, reason, Finding("profiles", "each tracks its variable", Result.REFUTED))
        on = score > threshold
        found.append(Reader(sites[n], direction, threshold, float(score[~on].mean()), float(score[on].mean())))
    return found


def switches(study: StructureStudy, found: Sequence[Reader], first: int, second: int) -> list[Arm]:
    """The first profile set off, then on.

    The edit is written at right angles to the second profile. A residual stream would otherwise carry it straight
    into that reading, and any two directions that overlap would seem linked.
    """
    source, write = found[first], found[first].direction
    if 0 < abs(cosine := source.cosine(found[second])) <= study.thresholds.collinear:
        write = (write - cosine * found[second].direction) / (1 - cosine**2)
    position = study.profiles[first].position
    return [
        Arm(name, (Clamp(source.site, position, source.direction[None], np.array([value]), write[None]),))
        for name, value in (("off", source.off), ("on", source.on))
    ]
