"""What freezing refuses in a chord study's dossier, rivals and indicators. None of it needs the model."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from defeater.errors import InputError, blaming, nearest
from defeater.record.changes import edits
from defeater.record.record import EXPLORED, Record, is_frozen
from defeater.rules.gates.statistics import MIN_CELL, count_units
from defeater.study.base import HELD_OUT, PRIVATE_FILE, STUDY_FILE
from defeater.study.chord import ChordStudy
from defeater.study.chord.constructs import CONSTRUCTS
from defeater.study.chord.dossier import read_source
from defeater.study.chord.items import figures, flags, irrelevant, opposed
from defeater.study.item import Item
from defeater.study.items import refuse_overlap
from defeater.study.tables import read_text

_SAME_EVIDENCE = 0.999  # a correlation at which one column is a copy of another


def check_dossier(study: ChordStudy, folder: Path) -> None:
    dossier = study.dossier
    if dossier.boundary != "weights":
        raise InputError(
            f"the behaviour is decided outside the model ({dossier.boundary}), and no latent can explain that",
            'Study a part of it that the weights produce, and set boundary = "weights".',
            field="dossier.boundary",
        )
    term = re.compile(rf"(?<![a-z0-9]){re.escape(_plain(read_source(folder).term))}s?(?![a-z0-9])")
    public = {
        "claim": study.claim,
        **{f"dossier.{key}": str(text) for key, text in dossier if key not in ("boundary", "library")},
        "rivals": " | ".join(f"{rival.name} | {rival.column}" for rival in study.rivals),
        "indicators": " | ".join(f"{one.column} | {one.evidence}" for one in study.indicators if one.column),
        "a comment": " | ".join(re.findall("#.*", read_text(folder / STUDY_FILE))),
    }
    for field, text in public.items():
        if term.search(_plain(text)):
            fix = f"Use the operational name. The term stays in {PRIVATE_FILE} until every gate has passed."
            raise InputError("it gives away the source term", fix, field=field)


def check_order(study: ChordStudy, folder: Path) -> None:
    """Once `explore` has shown latents, the dossier may be neither written nor changed."""
    if not (folder / EXPLORED).is_file():
        return
    old = Record(folder) if is_frozen(folder) else None
    if old and dict(old.study).get("dossier") == study.dossier and f"{PRIVATE_FILE} has changed" not in edits(old):
        return
    raise InputError(
        f"{EXPLORED} shows that latents were looked at before this dossier was frozen, so gate 1 cannot pass",
        "Start a new study, with new discovery items, and freeze it before you explore.",
        field="dossier",
    )


def _plain(text: str) -> str:
    """The same however it is cased, spaced or accented."""
    letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return " ".join(letters.casefold().split())


def check_rivals(study: ChordStudy, items: Mapping[str, Sequence[Item]]) -> None:
    columns, names = [rival.column for rival in study.rivals], {rival.name for rival in study.rivals}
    if min(len(set(columns)), len(names)) < len(columns):
        raise InputError("a rival is listed twice", "Give each its own column and name.", field="rivals")
    if (library := study.dossier.library) is not None:
        if library not in CONSTRUCTS:
            fix = f"{nearest(library, CONSTRUCTS)}Use one of {', '.join(CONSTRUCTS)}, or remove it for one of your own."
            raise InputError(f"there is no construct {library!r}", fix, field="dossier.construct")
        for column, meaning in CONSTRUCTS[library].rivals.items():
            if column not in columns:
                raise InputError(
                    f"the {CONSTRUCTS[library].profile} must face a mandatory rival that is missing: {meaning}",
                    f'Add [[rivals]] with column = "{column}", and cross that factor with the variable in the items.',
                    field="rivals",
                )
    if not any(rival.lexical for rival in study.rivals):
        fix = "Cross the variable with the words that usually go with it, and mark that rival `lexical = true`."
        raise InputError("there is no lexical counterfactual", fix, field="rivals")

    for split in "discovery", HELD_OUT:
        groups = [item.group for item in items[split]]
        for column in columns:
            with blaming(field=f"items.{split}"):
                against, values = opposed(items[split], column), flags(items[split], column)
            fix = f"Cross {column!r} with `level`: each of the four combinations needs items."
            if len(set(zip(against, values, strict=True))) < 4:
                lack = "has no opposed items" if not against.any() else "is not crossed with the variable"
                raise InputError(f"in the {split} items, the rival {column!r} {lack}", fix, field="rivals")
            if (have := min(count_units(groups, against), count_units(groups, ~against))) < MIN_CELL:
                cause = f"the rival {column!r} agrees, or is opposed, in only {have} independent {split} items"
                raise InputError(cause, f"Give at least {MIN_CELL} of each.", field="rivals")


def check_mentions(items: dict[str, list[Item]]) -> None:
    idle = irrelevant(items[HELD_OUT])
    if not idle or any(item.prompt == items[HELD_OUT][index].prompt for index, item in idle.items()):
        fix = "Give level-1 items another, `irrelevant` prompt, which keeps their key word where it does not matter."
        raise InputError("the held-out items do not test mere mention", fix, field="items.test")
    # One may be the prompt of another held-out item, but none may be something that a choice was made on.
    refuse_overlap(items | {HELD_OUT: list(idle.values())})


def check_indicators(study: ChordStudy, items: Mapping[str, Sequence[Item]]) -> None:
    def refuse(first: str, second: str) -> InputError:
        fix = "Keep one, and add an indicator of another kind: label, behaviour, probe, patch or column."
        return InputError(
            f"{first!r} and {second!r} rest on the same evidence, so they are one", fix, field="indicators"
        )

    for a, b in combinations(study.indicators, 2):
        if _plain(a.evidence or a.kind) == _plain(b.evidence or b.kind) or a.name == b.name:
            raise refuse(a.name, b.name)
    with blaming(field="items.test"):
        given = {
            one.name: figures(items[HELD_OUT], one.column or "level")
            for one in study.indicators
            if one.kind in ("label", "column")
        }
    for name, values in given.items():
        if not np.ptp(values):
            raise InputError(f"{name!r} is the same on every held-out item", "Use one that varies.", field="indicators")
    for first, second in combinations(given, 2):
        if abs(np.corrcoef(given[first], given[second])[0, 1]) > _SAME_EVIDENCE:
            raise refuse(first, second)
    if "probe" not in items and any(indicator.kind == "probe" for indicator in study.indicators):
        raise InputError(
            "a probe fitted on the discovery items would share the candidate's evidence",
            "Add a `probe` split, with items from another task that has the same variable.",
            field="items.probe",
        )
