"""Validate a study, pin all that it names, and write its lock."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from defeater.errors import ChangedError, InputError, blaming
from defeater.protocols.kinds import PROTOCOL_VERSION, kind
from defeater.protocols.running.bench import Bench, Equipment
from defeater.record.changes import edits, refuse_altered, refuse_edited
from defeater.record.files import json_bytes, sha256
from defeater.record.journal import RECORD, Journal
from defeater.record.lock import LOCK, Amendment, Input, Lock, aliases, commitment, renamed
from defeater.record.privacy import giveaways
from defeater.record.record import ITEMS, PLACES, RECEIPT, SALT, Record, is_frozen
from defeater.study.base import HELD_OUT, PRIVATE_FILE, STUDY_FILE, Study
from defeater.study.item import Item, fingerprint
from defeater.study.items import refuse_overlap
from defeater.study.language import Function
from defeater.study.load import load_study
from defeater.study.tables import read_bytes


def freeze(folder: str | PathLike[str], *, amend: str | None = None, device: str | None = None) -> Lock:
    """Write `study.lock`. Freezing an unchanged study again does nothing; a changed one needs a reason to `amend`."""
    folder = Path(folder)
    old = Record(folder) if is_frozen(folder) else None
    if old:
        with old.journal.writing():  # which completes a freeze that was interrupted
            refuse_altered(old)
        if amend is None:
            refuse_edited(old)
            Bench.pinned(old.study, folder, old.lock.pins, Equipment(), to_open=False)
            return old.lock
    if amend is not None and not (old and amend.strip()):
        raise InputError("an amendment needs a frozen study and a reason", "Leave it out, or say why.", folder, "amend")
    draft = draw_up(load_study(folder), folder, Equipment(device))
    if old and amend:
        draft = _amending(draft, old, amend)
    return draft.commit(folder, after=old.journal.head if old else None).lock


@dataclass(frozen=True)
class Draft:
    """A lock that has passed every check and is not yet written."""

    lock: Lock
    bench: Bench
    items: dict[str, list[Item]]
    own: dict[str, bytes]  # files kept beside this lock's steps
    archived: Mapping[str, bytes | None] = field(default_factory=dict)

    def commit(self, folder: Path, after: str | None = None) -> Record:
        lock = self.lock.model_dump(mode="json")
        paths = [frozen.path for frozen in self.lock.inputs.values()] + [pin.source for pin in self.lock.pins.values()]
        names = aliases([*paths, *(sae["model"] or "" for sae in self.lock.saes.values())])
        own = self.own | ({PLACES: json_bytes({alias: path for path, alias in names.items()})} if names else {})
        journal = Journal(folder)
        with journal.writing():
            if journal.head != after:
                raise ChangedError("another process changed this study meanwhile", "Freeze it again.", folder)
            generation = 1 + sum(entry.event == "freeze" for entry in journal.entries)
            files = {f"{RECORD}/{generation}/{name}": content for name, content in own.items()}
            journal.append("freeze", "lock", {LOCK: json_bytes(renamed(lock, names)), **files, **self.archived})
        return Record(folder)


def draw_up(study: Study, base: Path, equipment: Equipment, binding: bool = True) -> Draft:
    with blaming(base / STUDY_FILE):
        inputs = {name: _input(path, name, base) for name, path in _files(study).items()}
        items = study.read_items(base)
        refuse_overlap(items)
        bench = Bench.pinning(study, base, equipment)
        bench.study = kind(study.kind).check(bench, items, binding)

    document = bench.study.model_dump(mode="json")
    for table, frozen in bench.pins.items():
        if isinstance(document.get(table), dict):
            document[table]["revision"] = frozen.commit
    rows = {
        split: [{key: value for key, value in vars(item).items() if value} for item in items[split]] for split in items
    }
    own = {ITEMS: json_bytes(rows), STUDY_FILE: read_bytes(base / STUDY_FILE)}
    private = None
    if (base / PRIVATE_FILE).is_file():
        own[SALT] = secrets.token_hex(32).encode()
        private = commitment(own[SALT], read_bytes(base / PRIVATE_FILE))
    saes = {name: bench.sae if name == "sae" else bench.read_sae(name) for name in study.saes() if name in bench.pins}
    lock = Lock(
        defeater=version("defeater"),
        protocol=PROTOCOL_VERSION,
        study=document,
        inputs=inputs,
        items=sha256(own[ITEMS]),
        pins=dict(bench.pins),
        saes={name: asdict(sae.conventions) for name, sae in saes.items()},
        private=private,
    )
    return Draft(lock, bench, items, own)


def _files(study: Study) -> dict[str, str]:
    files = {"study": STUDY_FILE} | study.files()
    for name, metric in study.metrics().items():
        if isinstance(metric, Function) and ":" in metric.name:
            files[f"{name}.name"] = metric.name.rpartition(":")[0]
    for name, sae in study.saes().items():
        corpus = sae.train.corpus_files if sae.train else ()
        files |= {f"{name}.train.corpus[{number}]": path for number, path in enumerate(corpus)}
    return files


def _input(path: str, name: str, base: Path) -> Input:
    if not (file := base / path).is_file():
        raise InputError(f"there is no file {path!r}", "Paths are relative to the study's folder.", field=name)
    return Input(path=path, sha256=sha256(file))


def _amending(draft: Draft, old: Record, reason: str) -> Draft:
    """The draft as the successor of `old`, whose lock and receipt move in with its steps."""
    if giveaways(old).secrets.search(reason):
        cause = "the reason names a private field or a local path, and it will be public"
        raise InputError(cause, "Word it without that.", old.folder, "amend")
    seen: set[str] = set()
    generation = 0
    for entry in old.journal.entries:
        generation += entry.event == "freeze"
        if entry.event == "open":
            rows = json.loads(old.content(f"{RECORD}/{generation}/{ITEMS}"))[HELD_OUT]
            seen |= {fingerprint(row["prompt"]) for row in rows}
    repinned = [
        f"the {name} weights have changed" for name, pin in old.lock.pins.items() if draft.lock.pins.get(name) != pin
    ]
    if not (changes := edits(old) + repinned):
        raise InputError("nothing has changed since the freeze", "Edit the study first.", old.folder, "amend")
    amendment = Amendment(
        parent=old.journal.manifest()[LOCK],
        reason=reason,
        changes=changes,
        held_out_seen=bool(seen),
        reused_items=sum(fingerprint(item.prompt) in seen for item in draft.items[HELD_OUT]),
    )
    archived: dict[str, bytes | None] = {old.own(LOCK): old.content(LOCK)}
    if old.finished:
        archived |= {old.own(RECEIPT): old.content(RECEIPT), RECEIPT: None}
    return replace(draft, lock=draft.lock.model_copy(update={"amendment": amendment}), archived=archived)
