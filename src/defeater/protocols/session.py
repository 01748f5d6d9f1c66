"""A frozen study being run: its bench, its record, and the one way that measurements get on record."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from defeater.backends.arms import for_items
from defeater.backends.interface import Arm, Backend, Readout
from defeater.errors import InputError
from defeater.progress import log, task
from defeater.protocols.bench import Bench
from defeater.record.lock import aliases
from defeater.record.measurement import Measurement, packed, read_measurement
from defeater.record.record import Record, Step
from defeater.study.item import Item
from defeater.study.sae import Recipe

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

# A crash loses at most one chunk. They are fixed, so that a record does not depend on the machine's memory.
_CELLS_PER_CHUNK = {"language": 2048, "diffusion": 128}


@dataclass(frozen=True)
class Job:
    items: Sequence[Item]
    arms: Sequence[Arm]
    readouts: Sequence[Readout]
    seeds: Sequence[int]


class Measurer:
    """Measures jobs on one back end, which must prove its fast path on each new kind of job."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._proved: set[frozenset[Any]] = set()

    def __call__(self, job: Job) -> tuple[list[np.ndarray], Step]:
        """The readouts, and what the record should say of how they were measured."""
        edits = {tuple((type(edit), edit.site, edit.positions) for edit in arm.edits) for arm in job.arms if arm.edits}
        kind = frozenset(edits | {type(readout) for readout in job.readouts})
        account: Step = {}
        if not any(kind <= proved for proved in self._proved):
            proof = self._backend.prove(job.items, job.arms, job.readouts, job.seeds)
            account = {"proof": asdict(proof), "conditions": self._backend.conditions()}
            self._proved.add(kind)
            if proof.path == "plain":
                log.warning("Running the plain forward pass: %s", proof.note)
        return self._backend.measure(job.items, job.arms, job.readouts, job.seeds), account


class Session:
    def __init__(self, record: Record, bench: Bench) -> None:
        self.record, self.bench = record, bench

    @cached_property
    def backend(self) -> Backend:
        backend = self.bench.backend
        begun, now = self.record.step("conditions", backend.conditions)["device"], backend.conditions()["device"]
        if begun != now:
            # Generators differ between kinds of device, so the arms would no longer share their noise.
            raise InputError(f"this run began on {begun} and cannot go on with {now}", f"Run it with --device {begun}.")
        return backend

    def measure(
        self,
        name: str,
        items: Sequence[Item],
        arms: Sequence[Arm],
        readouts: Mapping[str, Readout],
        seeds: Sequence[int] = (0,),
    ) -> Measurement:
        """Measure the chunks of this grid that are not on record, and return it all as recorded."""
        size = max(1, _CELLS_PER_CHUNK[self.bench.study.model.kind] // (len(arms) * len(seeds)))
        spans = [slice(start, start + size) for start in range(0, len(items), size)]
        missing = {f"{name}.{n}": span for n, span in enumerate(spans) if not self.record.has(f"{name}.{n}")}
        jobs = (Job(items[span], for_items(arms, span), list(readouts.values()), seeds) for span in missing.values())
        plan = {"chunks": len(spans), "arms": [arm.name for arm in arms], "seeds": list(seeds)}

        def store(chunk: str, arrays: list[np.ndarray], account: Step) -> None:
            values = packed(dict(zip(readouts, arrays, strict=True)), self.record.own(chunk))
            self.record.step(
                chunk, lambda: plan | {"items": [item.id for item in items[missing[chunk]]]} | account | values
            )

        results = self._measured(jobs) if missing else iter(())
        # One chunk is written while the next is measured.
        with (
            task(f"{name} ({len(arms)} arms, {len(items)} items)", len(missing)) as advance,
            ThreadPoolExecutor(1) as writer,
        ):
            writing: Future[None] = writer.submit(lambda: None)
            for chunk, result in zip(missing, results, strict=True):
                writing.result()
                writing = writer.submit(store, chunk, *result)
                advance(1)
            writing.result()
        return read_measurement(self.record, name)

    def train(
        self, recipes: Sequence[Recipe], sites: Sequence[str], name: str = "saes", **options: Any
    ) -> "list[Dictionary]":
        """Train SAEs into the record, or load those on record. The options are those of `train_family`."""
        from defeater.protocols.training import train_family
        from defeater.sae.loading import load_sae

        def train() -> Step:
            scratch, held_out = self.record.scratch() / name, self.record.held_out_fingerprints()
            source, base = self.bench.study.model.source, self.bench.base
            model = aliases([source]).get(source, source)
            family = train_family(
                self.backend, recipes, sites, scratch, model=model, held_out=held_out, base=base, **options
            )
            folders = [member.folder.relative_to(scratch).as_posix() for member in family]
            files = {path.relative_to(scratch).as_posix(): path for m in family for path in m.folder.iterdir()}
            members = [
                {"folder": folder, "site": member.site, "recipe": member.recipe.model_dump(exclude={"corpus"})}
                | {"quality": member.quality.model_dump()}
                for folder, member in zip(folders, family, strict=True)
            ]
            return {"members": members} | files

        return [
            load_sae(self.record.file(name, member["folder"])) for member in self.record.step(name, train)["members"]
        ]

    def _measured(self, jobs: Iterable[Job]) -> Iterator[tuple[list[np.ndarray], Step]]:
        return map(self._measurer, jobs)

    @cached_property
    def _measurer(self) -> Measurer:
        return Measurer(self.backend)
