"""A frozen study being run: its bench, its record, and the one way that measurements get on record."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from defeater.backends.arms import for_items
from defeater.backends.interface import Arm, Backend, Readout
from defeater.errors import InputError
from defeater.progress import task
from defeater.protocols.running.bench import Bench
from defeater.protocols.running.jobs import Done, Job, Measurer
from defeater.protocols.running.workers import Workers
from defeater.record.lock import aliases
from defeater.record.measurement import Measurement, packed, read_measurement
from defeater.record.record import Record, Step
from defeater.study.item import Item
from defeater.study.sae import Recipe

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

# A crash loses at most one chunk. They are fixed, so that a record does not depend on the machine's memory.
_CELLS_PER_CHUNK = {"language": 2048, "diffusion": 512}
_READOUTS_PER_CELL = 64  # a cell with more counts as several, so that memory stays level in a large audit


@dataclass
class Session:
    record: Record
    bench: Bench
    workers: Workers | None = None  # None: measure in this process

    @property
    def backend(self) -> Backend:
        return self.bench.backend

    def measure(
        self,
        name: str,
        items: Sequence[Item],
        arms: Sequence[Arm],
        readouts: Mapping[str, Readout],
        seeds: Sequence[int] = (0,),
    ) -> Measurement:
        """Measure the chunks of this grid that are not on record, and return it all as recorded."""
        weight = len(arms) * len(seeds) * -(-len(readouts) // _READOUTS_PER_CELL)
        size = max(1, _CELLS_PER_CHUNK[self.bench.study.model.kind] // weight)
        spans = [slice(start, start + size) for start in range(0, len(items), size)]
        missing = {f"{name}.{n}": span for n, span in enumerate(spans) if not self.record.has(f"{name}.{n}")}
        jobs = (Job(items[span], for_items(arms, span), list(readouts.values()), seeds) for span in missing.values())
        plan = {"chunks": len(spans), "arms": [arm.name for arm in arms], "seeds": list(seeds)}

        def store(chunk: str, done: Done) -> None:
            if conditions := done.account.get("conditions"):
                self._refuse_other_device(conditions)
            values = packed(dict(zip(readouts, done.arrays, strict=True)), self.record.own(chunk))
            ids = [item.id for item in items[missing[chunk]]]
            self.record.step(chunk, lambda: plan | {"items": ids} | done.account | values)

        results = self.workers.map(jobs) if self.workers else (self._measurer(job) for job in jobs)
        # One chunk is written while the next is measured.
        with (
            task(f"{name} ({len(arms)} arms, {len(items)} items)", len(missing)) as advance,
            ThreadPoolExecutor(1) as writer,
        ):
            writing: Future[None] = writer.submit(lambda: None)
            for chunk, result in zip(missing, results, strict=True):
                writing.result()
                writing = writer.submit(store, chunk, result)
                advance(1)
            writing.result()
        return read_measurement(self.record, name)

    def train(self, wanted: Sequence[tuple[str, Recipe]], name: str, **options: Any) -> "list[Dictionary]":
        """Train SAEs into the record, or load those on record. The options are those of `training.train_members`."""
        from defeater.protocols.running.training import train_members
        from defeater.sae.loading import load_sae

        def train() -> Step:
            scratch, held_out = self.record.scratch() / name, self.record.held_out_fingerprints()
            source, base = self.bench.study.model.source, self.bench.base
            model = aliases([source]).get(source, source)
            family = train_members(self.backend, wanted, scratch, model=model, held_out=held_out, base=base, **options)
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

    def _refuse_other_device(self, conditions: Step) -> None:
        """Generators differ between kinds of device, so arms measured on two would not share their noise."""
        begun, now = self.record.step("conditions", lambda: conditions)["device"], conditions["device"]
        if begun != now:
            raise InputError(f"this run began on {begun} and cannot go on with {now}", f"Run it with --device {begun}.")

    @cached_property
    def _measurer(self) -> Measurer:
        return Measurer(self.backend)
