"""Train one SAE, or a family over seeds, widths and sites."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from defeater.backends.interface import Backend
from defeater.errors import InputError, blaming
from defeater.protocols.running.bench import Bench, Equipment
from defeater.protocols.running.training import Trained, train_family
from defeater.record.files import json_bytes, sha256
from defeater.study.base import STUDY_FILE
from defeater.study.item import Item, fingerprint
from defeater.study.items import read_items
from defeater.study.load import validated
from defeater.study.outline import Outline, load_outline
from defeater.study.sae import HUB_PREFIX, Recipe

Place = str | PathLike[str]


def train(
    model: Place | Backend,
    out: Place,
    *,
    sites: str | Sequence[str] = (),
    widths: Sequence[int] = (),
    seeds: Sequence[int] = (),
    corpus: Place | Sequence[Place] = (),
    task: Place | Sequence[str] | None = None,
    hold_out: Place | Sequence[Place] = (),
    dtype: str | None = None,
    start_token: bool | None = None,
    device: str | None = None,
    **settings: Any,
) -> list[Trained]:
    """Write an SAE for each site, width and seed into its own folder under `out`. Calling it again resumes.

    `model` is a hub id, a model's folder, a loaded `LanguageModel`, or a study's folder, which then supplies the model,
    site, recipe and task prompts. `settings` are the keys of a `[sae.train]` recipe. `task` is an item file or a list
    of prompts. Never trained on: the prompts of the item files or studies in `hold_out`, and the test items of any
    study whose folder holds `out` or the text.
    """
    out, sites, corpus = Path(out), _listed(sites), [str(source) for source in _listed(corpus)]
    named = isinstance(model, str | PathLike)
    folder = Path(model) if isinstance(model, str | PathLike) and (Path(model) / STUDY_FILE).is_file() else None
    outline = (
        load_outline(folder) if folder else validated(Outline, {"model": {"source": str(model) if named else "-"}})
    )
    declared = outline.sae.train.model_dump(exclude_unset=True) if outline.sae and outline.sae.train else {}
    if folder and not corpus:
        corpus = [name if name.startswith(HUB_PREFIX) else str(folder / name) for name in declared.get("corpus", ())]
    recipes = [
        validated(Recipe, declared | settings | width | seed | {"corpus": corpus})
        for width in [{"width": width} for width in _listed(widths)] or [{}]
        for seed in [{"seed": seed} for seed in _listed(seeds)] or [{}]
    ]
    if not (sites := sites or _listed(outline.site or ())):
        raise InputError("no site is given", 'Name one or more, such as "transformer.h.8".', field="site")

    task_file = [task] if isinstance(task, str | PathLike) else []
    task_items = _task_items(task, outline, folder)
    nearby = _enclosing_studies([out, *recipes[0].corpus_files, *task_file]) | ({folder.resolve()} if folder else set())
    held_out = frozenset().union(*map(_held_out, {*nearby, *map(Path, _listed(hold_out))}))

    given = {name: value for name, value in {"dtype": dtype, "start_token": start_token}.items() if value is not None}
    backend: Any = model
    if named:
        spec = validated(type(outline.model), outline.model.model_dump() | given)
        alone = outline.model_copy(update={"model": spec, "sae": None, "metric": None})
        bench = Bench.pinning(alone, folder or Path(), Equipment(device))
        backend, source, weights = bench.backend, spec.source, sha256(json_bytes(bench.pins["model"].files))
    elif given or device:
        raise InputError("a loaded model has its own dtype, device and start token", "Set them when you load it.")
    else:
        source = backend.model.name_or_path
        weights = sha256(json_bytes([part.flatten()[:8] for part in backend.model.parameters() if not part.is_meta]))
    with blaming(field="site"):
        sites = [backend.resolve(site) for site in sites]
    return train_family(
        backend,
        recipes,
        sites,
        out,
        model=source,
        weights=weights,
        task_items=task_items,
        held_out=held_out,
        positions=outline.grid,
    )


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | int | PathLike) else list(value)


def _task_items(task: Place | Sequence[str] | None, outline: Outline, folder: Path | None) -> list[Item]:
    if task is None:
        return outline.split("discovery", folder) if folder else []
    return read_items(str(task) if isinstance(task, str | PathLike) else tuple(task), "task", Path())


def _enclosing_studies(places: Iterable[Place]) -> set[Path]:
    paths = [Path(place).resolve() for place in places]
    return {folder for path in paths for folder in (path, *path.parents) if (folder / STUDY_FILE).is_file()}


def _held_out(place: Path) -> frozenset[str]:
    if place.is_dir():
        return load_outline(place).held_out(place)
    return frozenset(fingerprint(item.prompt) for item in read_items(str(place), "hold_out", Path()))
