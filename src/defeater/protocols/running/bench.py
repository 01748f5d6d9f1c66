"""A study's weights, found and checked, and opened on first use."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from defeater.backends.interface import Backend, Resources
from defeater.backends.opening import import_libraries, package
from defeater.errors import ChangedError, blaming
from defeater.record import hub
from defeater.record.pins import Pin, pin
from defeater.sae.files import sae_files
from defeater.study.base import Study
from defeater.study.language import LanguageSpec
from defeater.study.section import Sourced

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

T = TypeVar("T")
Scorer = Callable[[list[str], list[str]], Sequence[float]]


@dataclass(frozen=True)
class Equipment:
    """What the caller brings. None of it may change a result."""

    device: str | None = None
    model: Any = None
    scorer: Scorer | None = None
    expected_cells: int = 0


@dataclass
class Bench:
    study: Study
    base: Path  # the folder that the study's paths are relative to
    pins: Mapping[str, Pin]  # by field
    folders: Mapping[str, Path]  # by source
    equipment: Equipment

    @classmethod
    def pinning(cls, study: Study, base: Path, equipment: Equipment) -> "Bench":
        """For a study that is not frozen: find its weights, and pin them as they are now."""
        sources, found = _sources(study), {}
        for field, (source, revision, choose) in sources.items():
            with blaming(field=f"{field}.source"):
                found[field] = hub.locate(source, choose, revision, base)
        pins = _hashing({field: partial(pin, sources[field][0], located) for field, located in found.items()}, study)
        folders = {pins[field].source: located.folder for field, located in found.items()}
        bench = cls(study, base, pins, folders, equipment)
        spec = study.model
        if isinstance(spec, LanguageSpec) and spec.start_token is None and "sae" in pins:
            spec = spec.model_copy(update={"start_token": bench.sae.conventions.start_token})
            bench.study = study.model_copy(update={"model": spec})
        return bench

    @classmethod
    def pinned(
        cls, study: Study, base: Path, pins: Mapping[str, Pin], equipment: Equipment, to_open: bool = True
    ) -> "Bench":
        """For a frozen study: fetch exactly what it pinned. Not `to_open`, it is only checked."""
        folders = {}
        for field, frozen in pins.items():
            with blaming(field=f"{field}.source"):
                folder = folders[frozen.source] = frozen.fetch(base)
                if frozen.commit is None and (base / Path(frozen.source).expanduser()).is_dir():
                    present = {*hub.listing(folder), *frozen.files}
                    if added := set(_sources(study)[field][2](sorted(present))) - set(frozen.files):
                        cause = f"{', '.join(sorted(added))} would be loaded, and was added after the freeze"
                        raise ChangedError(cause, "Move it out of that folder.", frozen.source)
        checks = {field: partial(frozen.refuse_changed, folders[frozen.source]) for field, frozen in pins.items()}
        _hashing(checks, study if to_open else None)
        return cls(study, base, pins, folders, equipment)

    @cached_property
    def backend(self) -> Backend:
        given, spec = self.equipment, self.study.model
        resources = Resources(self.folders, given.device, given.model, given.scorer, given.expected_cells)
        with blaming(field="model"):
            if given.model is not None:
                from defeater.backends.runtime.identity import refuse_other_weights

                refuse_other_weights(
                    given.model, [self.folders[spec.source] / name for name in self.pins["model"].files]
                )
            backend: Backend = package(spec).open_backend(spec, resources)
        return backend

    @cached_property
    def sae(self) -> "Dictionary":
        """The SAE that the study names by source."""
        return self.read_sae("sae")

    def read_sae(self, field: str) -> "Dictionary":
        from defeater.sae.loading import read_sae

        frozen, k = self.pins[field], self.study.saes()[field].k
        with blaming(field=f"{field}.source"):
            return read_sae(self.folders[frozen.source], list(frozen.files), source=frozen.source, k=k)

    def on(self, field: str) -> "Bench":
        """The bench for another of the study's models."""
        study = self.study.model_copy(update={"model": self.study.models()[field]})
        return replace(self, study=study, equipment=replace(self.equipment, model=None))

    def expecting(self, cells: int) -> None:
        """Say how large the job is, before the back end opens."""
        self.equipment = replace(self.equipment, expected_cells=cells)


def _hashing(jobs: Mapping[str, Callable[[], T]], opening: Study | None) -> dict[str, T]:
    """Hashing weights and importing a back end each take seconds, so they are done at once."""

    def blamed(field: str) -> T:
        with blaming(field=f"{field}.source"):
            return jobs[field]()

    with ThreadPoolExecutor() as threads:
        results = threads.map(blamed, jobs)
        if opening:
            import_libraries(opening.model)
        return dict(zip(jobs, results, strict=True))


def _sources(study: Study) -> dict[str, tuple[str, str | None, hub.Chooser]]:
    """Every set of weights that the study names: its source, its revision, and which of its files are needed."""
    sources: dict[str, tuple[str, str | None, hub.Chooser]] = {}
    for field, sae in study.saes().items():
        if sae.source:
            sources[field] = sae.source, sae.revision, partial(sae_files, subfolder=sae.subfolder)
    for field, model in study.models().items():
        sources[field] = model.source, model.revision, partial(package(model).model_files, model)
    for field, metric in study.metrics().items():
        if isinstance(metric, Sourced) and all(metric.source != source for source, *_ in sources.values()):
            sources[field] = metric.source, metric.revision, partial(package(study.model).scorer_files, metric)
    return sources
