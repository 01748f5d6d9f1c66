"""One chunk of measuring, and what does it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from defeater.backends.interface import Arm, Backend, Readout
from defeater.progress import log
from defeater.study.item import Item


@dataclass(frozen=True)
class Job:
    items: Sequence[Item]
    arms: Sequence[Arm]
    readouts: Sequence[Readout]
    seeds: Sequence[int]


@dataclass(frozen=True)
class Done:
    arrays: list[np.ndarray]  # by readout
    account: dict[str, Any]  # for the first job of its kind: the conditions, and the fast path's proof


class Measurer:
    """Measures jobs on one back end, which must prove its fast path on each new kind of job."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._proved: set[frozenset[Any]] = set()

    def __call__(self, job: Job) -> Done:
        edits = {tuple((type(edit), edit.site, edit.positions) for edit in arm.edits) for arm in job.arms if arm.edits}
        kind = frozenset(edits | {type(readout) for readout in job.readouts})
        account = {}
        if not any(kind <= proved for proved in self._proved):
            proof = self._backend.prove(job.items, job.arms, job.readouts, job.seeds)
            account = {"proof": asdict(proof), "conditions": self._backend.conditions()}
            self._proved.add(kind)
            if proof.path == "plain":
                log.warning("Running the plain forward pass: %s", proof.note)
        return Done(self._backend.measure(job.items, job.arms, job.readouts, job.seeds), account)
