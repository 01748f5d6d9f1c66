"""A finished study run again with some settings changed. It gets a record of its own, and the verdict stands."""

import tomllib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from defeater.errors import InputError, blaming
from defeater.protocols.running.bench import Equipment, Scorer
from defeater.record.files import inside, sha256
from defeater.record.record import EXPLORATORY, Record, is_frozen
from defeater.rules.verdict import Verdict
from defeater.study.base import STUDY_FILE
from defeater.study.load import parse_study, read_toml
from defeater.workflows.freeze import draw_up
from defeater.workflows.run import carry_out
from defeater.workflows.scorer import checked_scorer
from defeater.workflows.verify import finished_record

_NAMES_A_FEATURE = ("latents", "weights", "select", "vector")


def run_exploratory(
    folder: str | PathLike[str], settings: Sequence[str], *, scorer: Scorer | None = None, device: str | None = None
) -> Verdict:
    """Each setting is a line of TOML, such as `steer.doses = [4.0]`. The same settings resume the same run."""
    study = finished_record(Path(folder))  # before the verdict, a look at the held-out items would spoil it
    document = _as_frozen(study)
    with blaming("--explore"):
        for setting in settings:
            _apply(setting, document)
        changed = parse_study(document)
    draft = draw_up(changed, study.folder, Equipment(device, scorer=checked_scorer(study, scorer)), binding=False)
    draft = replace(draft, lock=draft.lock.model_copy(update={"exploratory": list(settings)}))

    name = sha256(repr((study.journal.head, list(settings))).encode())[:8]
    place = inside(study.folder, f"{EXPLORATORY}/{name}/{STUDY_FILE}").parent
    record = Record(place) if is_frozen(place) else draft.commit(place)
    with record.journal.writing():
        return carry_out(record, draft.bench)


def _as_frozen(record: Record) -> dict[str, Any]:
    """The study as its author wrote it, so that defaults follow the new settings, but with the frozen weights."""
    document = read_toml(record.folder / STUDY_FILE)
    for table, pin in record.lock.pins.items():
        if pin.commit and isinstance(document.get(table), dict):
            document[table]["revision"] = pin.commit
    if record.study.kind == "steering" and record.has("saes"):
        document["sae"] = {"source": record.own(f"saes/{record.read('saes')['members'][0]['folder']}")}
    return document


def _apply(setting: str, document: dict[str, Any]) -> None:
    key, _, text = setting.partition("=")
    *tables, last = key.strip().split(".")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip()  # the shell has eaten its quotes
    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise InputError(f"{table} is not a table", "Write it like 'steer.doses=[4.0]'.", field=key)
    if tables == ["feature"] and last in _NAMES_A_FEATURE and last != "weights":
        for other in _NAMES_A_FEATURE:
            document.pop(other, None)
    document[last] = value
