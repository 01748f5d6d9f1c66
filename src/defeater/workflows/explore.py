"""Find and show candidates, on discovery items alone."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from defeater.errors import InputError, blaming
from defeater.progress import log
from defeater.protocols.common.checks import check_latents, check_site
from defeater.protocols.common.choices import MAX_UNEXPLAINED
from defeater.protocols.common.loading import load_check
from defeater.protocols.running.bench import Bench, Equipment
from defeater.protocols.running.training import train_family
from defeater.protocols.search import patching
from defeater.protocols.search.exploration import Exploration, feature_lines, in_words, promoted_tokens
from defeater.protocols.search.profiles import SHOWN, Profile, describe, observe
from defeater.protocols.search.selection import select
from defeater.record.files import inside, json_bytes, sha256
from defeater.record.lock import aliases
from defeater.record.record import EXPLORED, Record, is_frozen
from defeater.study.base import HELD_OUT, STUDY_FILE
from defeater.study.corpus import Diet
from defeater.study.item import Item
from defeater.study.language import Contrast
from defeater.study.load import validated
from defeater.study.model import Metric
from defeater.study.outline import Outline, Sketch, load_outline
from defeater.study.positions import Positions
from defeater.study.selection import Selection

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

_TRAINED = ".explore"
_MOST_SHOWN = 256


def explore(
    folder: str | PathLike[str],
    *,
    latents: Sequence[int] = (),
    site: str | None = None,
    top: int = SHOWN,
    scan: bool = False,
    model: Any = None,
    device: str | None = None,
    **evidence: Any,
) -> Exploration:
    """Rank a study's latents, or describe the `latents` named, and add each one shown to `explored.jsonl`.

    `evidence` takes the keys of a selection rule: `words`, `pairs`, `variable`, `positive`, `score`, `by` and `count`.
    With none, the study's own feature is shown, or else the latents that go with its metric. With `scan`, it patches
    every layer and position between `pairs` instead. The study need not be finished, and its test items stay unread.
    """
    folder = Path(folder)
    outline = load_outline(folder)
    if not 1 <= top <= _MOST_SHOWN or len(latents) > _MOST_SHOWN:
        raise InputError(f"from 1 to {_MOST_SHOWN} latents can be shown at once", "Ask for that many.", field="top")
    split, items = _items(outline, folder)
    rule, latents = _question(outline, evidence, latents)
    metric = outline.metric or (Contrast() if outline.model.kind == "language" else None)
    needed = {"metric": metric if scan or (rule and rule.score) else None, **({"sae": None} if scan else {})}
    with blaming(folder / STUDY_FILE):
        if outline.sae is None and not scan:
            raise InputError("there is no SAE to explore", "Add [sae] with a `source`, or a recipe.", field="sae")
        bench = Bench.pinning(outline.model_copy(update=needed), folder, Equipment(device, model))
        if scan:
            return Exploration(split=split, items=len(items), scan=_scan(bench, items, rule, metric))
        with blaming(field="feature.site"):
            site = check_site(bench, site or outline.site)
        found = _look(bench, outline, site, items, rule, latents, top)
    exploration = Exploration(split=split, items=len(items), **found)
    _log(folder, outline, exploration)
    return exploration


def _items(outline: Outline, folder: Path) -> tuple[str, list[Item]]:
    if outline.kind == "chord":
        if not is_frozen(folder):
            raise InputError("a chord's dossier is frozen before any latent is seen", "Freeze it first.", folder)
        return "discovery", Record(folder).items("discovery")
    split = "discovery" if "discovery" in outline.items else "calibration"
    corpus = outline.sae.train.corpus_files if outline.sae and outline.sae.train else []

    def place(source: Any) -> Any:
        return (folder / source).resolve() if isinstance(source, str) else source

    if HELD_OUT in outline.items and place(outline.items[HELD_OUT]) in map(place, [outline.items.get(split), *corpus]):
        cause = f"the test items are named as {split} items or training text too"
        raise InputError(cause, "Keep them in a file of their own.", folder / STUDY_FILE, "items.test")
    if not (items := outline.split(split, folder)):
        raise InputError("there are none", "Add items to explore on.", folder / STUDY_FILE, "items.discovery")
    return split, items


def _question(outline: Outline, evidence: dict[str, Any], latents: Sequence[int]) -> tuple[Selection | None, list[int]]:
    """A rule to rank by, or else latents to describe."""
    if latents and evidence:
        raise InputError("latents are either named or ranked", "Give `latents` or evidence, not both.")
    if latents or (outline.feature.latents and not evidence):
        return None, list(validated(Sketch, {"latents": latents or outline.feature.latents}).latents)
    default: dict[str, Any] = {}
    if not evidence.keys() & {"words", "pairs", "variable", "score"}:
        if outline.kind == "audit":
            raise InputError("an audit has no one feature to show", "Give `words`, `pairs`, `variable` or `latents`.")
        own = outline.feature.select
        default = own.model_dump() if own else {"variable": "level"} if outline.kind == "chord" else {"score": True}
    return validated(Selection, default | evidence), []


def _scan(bench: Bench, items: list[Item], rule: Selection | None, metric: Metric | None) -> patching.Scan:
    if bench.study.model.kind != "language" or metric is None:
        raise InputError("only a language model's layers can be scanned", "Name sites one at a time instead.")
    if rule and rule.pairs:
        return patching.scan(bench.backend, items, rule.counterparts(items), metric)
    if bench.study.kind != "chord":
        raise InputError("a scan patches between paired prompts", "Name the column of counterparts with `pairs`.")
    # A chord's items come in pairs, level 0 and then level 1, each scored on its own answers.
    return patching.scan(bench.backend, items[1::2], items[::2], metric)


def _look(
    bench: Bench, outline: Outline, site: str, items: list[Item], rule: Selection | None, latents: list[int], top: int
) -> dict[str, Any]:
    backend, seeds, trained = bench.backend, outline.steer.seeds[:1] or (0,), "sae" not in bench.pins
    sae = _trained(bench, site, items, outline.grid) if trained else bench.sae
    check_latents(tuple(latents), sae.width, sae)
    fits = load_check(backend, sae, site, items, seeds, outline.grid)["unexplained"]
    view, unexplained = min(fits.items(), key=lambda fit: fit[1])
    if not unexplained <= MAX_UNEXPLAINED:
        log.warning("the SAE leaves %.2f of the variance unexplained here, which would fail a load check", unexplained)

    candidates: Sequence[Profile]
    if rule is None:
        candidates = describe(sae, observe(backend, items, [view], outline.grid, seeds)[0], items, latents)
        paste = feature_lines(site, latents)
    else:
        positions = outline.positions or ("last" if outline.model.kind == "language" else "all")
        chosen = select(
            backend, sae, view, rule, items, positions, seeds, metric=bench.study.metrics().get("metric"), shown=top
        )
        # A run trains its own SAE, whose ids may differ from this one's. The rule carries over.
        candidates, paste = chosen.candidates, feature_lines(site, rule if trained else chosen)
    return {
        "site": view,
        "evidence": in_words(rule) if rule else "named",
        "unexplained": unexplained if unexplained < float("inf") else None,
        "candidates": tuple(candidates),
        "promoted": promoted_tokens(backend, sae, view, [one.latent for one in candidates], items),
        "paste": paste if outline.kind == "steering" else "",
    }


def _trained(bench: Bench, site: str, items: list[Item], grid: Positions) -> "Dictionary":
    """The study's recipe, trained once for each model and text, outside the record."""
    spec, model = bench.study.sae, bench.study.model
    assert spec and spec.train
    text = Diet(spec.train, items, frozenset(), bench.base, grid).identity()
    name = sha256(json_bytes([model.model_dump(), bench.pins["model"].model_dump(), spec.model_dump(), text]))[:12]
    home = inside(bench.base, f"{_TRAINED}/{name}")
    [trained] = train_family(
        bench.backend, [spec.train], [site], home, model=model.source, task_items=items, base=bench.base, positions=grid
    )
    return trained.load()


def _log(folder: Path, outline: Outline, exploration: Exploration) -> None:
    if (path := folder / EXPLORED).is_symlink():
        raise InputError("it is a link, and nothing is written outside the study", "Remove it.", path)
    source = outline.sae and outline.sae.source
    common = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "site": exploration.site,
        "sae": aliases([source]).get(source, source) if source else "the recipe",
        "evidence": exploration.evidence,
    }
    lines = [
        common
        | {"latent": one.latent, "rank": rank, "score": getattr(one, "score", None), "density": one.density}
        | {"tokens": [token for token, _ in one.tokens]}
        for rank, one in enumerate(exploration.candidates, 1)
    ]
    with path.open("ab", buffering=0) as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
