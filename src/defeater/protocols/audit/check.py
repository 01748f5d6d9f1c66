"""What freezing refuses in an audit. A bad row is named here, before anything runs."""

from collections.abc import Iterator
from pathlib import Path

from defeater.backends.interface import Score
from defeater.errors import InputError, blaming
from defeater.progress import log
from defeater.protocols.common import design
from defeater.protocols.common.checks import check_items, check_latents, check_positive, check_site, check_size
from defeater.protocols.running.bench import Bench
from defeater.rules.audit import default_controls, fewest_in_reach
from defeater.study.audit import MAX_LABELS, AuditStudy
from defeater.study.base import HELD_OUT
from defeater.study.item import Item
from defeater.study.labels import Label, read_labels
from defeater.study.model import Metric
from defeater.study.steering import Steer

Row = tuple[Path | None, str, Label]  # with the file and the place that an error should name


def check(bench: Bench, items: dict[str, list[Item]], binding: bool) -> AuditStudy:
    study = bench.study
    assert isinstance(study, AuditStudy)
    _refuse_unshared(study, items)
    steer, suggest = design.resolved_steer(study.steer, study.model, study.metric), study.labels.suggest
    rows: list[Row] = (
        [(None, "labels.suggest", Label(latent=0, label="house"))] if suggest else _rows(study, bench.base)
    )
    with blaming(field="labels.site"):
        site = check_site(bench, study.labels.site)

    claims: dict[tuple[int, Metric], str] = {}
    for file, place, label in rows:
        try:
            claim = label.latent, _checked_metric(bench, study, label, items, site, steer)
            if claim in claims:
                raise InputError(f"it repeats the claim of {claims[claim]}", "Remove one.")
            claims[claim] = f"{file.name}, {place}" if file else place
        except InputError as error:
            raise InputError(error.cause, error.fix, file, place) from None
    check_items(bench, items, site, steer, max((metric for _, metric in claims), key=_longest_answer))

    labels, rate = suggest.count if suggest else len(rows), study.rule.false_discovery_rate
    count = study.controls.count or default_controls(labels, rate)
    controls = study.controls.model_copy(update={"count": count})
    if binding:
        check_size(items, steer, controls, study.rule)
        _check_reach(labels, count, rate)
    resolved = {
        "labels": study.labels.model_copy(update={"site": site, "table": () if suggest else tuple(r[2] for r in rows)}),
        "steer": steer,
        "controls": controls,
        "rule": study.rule.resolved(),
    }
    return study.model_copy(update=resolved)


def _refuse_unshared(study: AuditStudy, items: dict[str, list[Item]]) -> None:
    """What labels cannot share, or what would make one label's score another's."""
    if study.steer.edit != "add":
        fix = "Test it in a steering study. Its controls read the feature, so labels cannot share them."
        raise InputError(f"an audit cannot {study.steer.edit}", fix, field="steer.edit")
    if study.metric.kind == "function":
        raise InputError("a function cannot be aimed at each label", "Use another kind of metric.", field="metric.kind")
    if isinstance(study.controls.positive, str):
        fix = 'Leave it out, or give a pair of patterns such as ["a text about {label}", "a text"].'
        raise InputError("one vector cannot raise every label's score", fix, field="controls.positive")
    if study.labels.suggest and study.model.kind != "language":
        raise InputError("a picture's top examples suggest no words", "Give a table of labels.", field="labels.suggest")
    for split in "calibration", HELD_OUT:
        for item in items[split]:
            if item.target or item.contrast:
                cause = f"item {item.id} has answers of its own, which would replace every label's"
                raise InputError(cause, "Remove its target and contrast.", field=f"items.{split}")


def _rows(study: AuditStudy, base: Path) -> list[Row]:
    labels = study.labels
    if labels.source and labels.table:
        raise InputError("both `source` and `table` are given", "Keep one.", field="labels")
    rows: list[Row] = [(None, f"labels.table[{n}]", label) for n, label in enumerate(labels.table)]
    rows += _read(study, base)
    if not 0 < len(rows) <= MAX_LABELS:
        cause = f"there are {len(rows)} labels, and an audit takes from 1 to {MAX_LABELS}"
        raise InputError(cause, "Choose among an export's rows with `latents = [...]`.", field="labels")
    if absent := set(labels.latents) - {label.latent for *_, label in rows}:
        raise InputError(f"no row labels latent {min(absent)}", "Remove it from the list.", field="labels.latents")
    return rows


def _read(study: AuditStudy, base: Path) -> Iterator[Row]:
    sources: dict[str, None] = {}
    for path in (base / name for name in study.labels.source):
        for place, source, label in read_labels(path, frozenset(study.labels.latents)):
            sources |= {source: None} if source else {}
            if len(sources) > 1:
                raise InputError(f"it mixes the labels of {' and '.join(sources)}", "Audit one SAE.", path, place)
            yield path, place, label


def _checked_metric(
    bench: Bench, study: AuditStudy, label: Label, items: dict[str, list[Item]], site: str, steer: Steer
) -> Metric:
    if study.sae.train:
        check_latents((label.latent,), study.sae.train.width, None)
    elif not study.labels.suggest:
        check_latents((label.latent,), bench.sae.width, bench.sae)
    metric = study.metric_of(label)
    assert steer.positions is not None
    longest = max([*items["calibration"], *items[HELD_OUT]], key=lambda item: len(item.prompt))
    for warning in bench.backend.check([longest], steer.positions, [Score(metric)], site):
        log.warning("latent %d: %s", label.latent, warning)
    check_positive(bench, study.controls_of(label), metric, site, items[HELD_OUT])
    return metric


def _check_reach(labels: int, controls: int, rate: float) -> None:
    reach = fewest_in_reach(labels, controls, rate)
    if reach > labels:
        raise InputError(f"{controls} controls are too few for any label to pass", "Give more.", field="controls.count")
    if reach > 1:
        log.warning("With %d controls, labels pass only if at least %d of the %d do.", controls, reach, labels)


def _longest_answer(metric: Metric) -> int:
    return max(map(len, metric.target + metric.contrast)) if metric.kind == "contrast" else 0
