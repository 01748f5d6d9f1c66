"""Training a family of SAEs on any back end, from one pass over the model."""

import json
import re
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from filelock import FileLock, Timeout

from defeater.backends.interface import Backend
from defeater.errors import InputError
from defeater.progress import task
from defeater.record.files import inside, json_bytes, sha256, staged, write
from defeater.study.corpus import Diet, is_held_out
from defeater.study.item import Item
from defeater.study.load import validated
from defeater.study.positions import Positions
from defeater.study.sae import Recipe

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary
    from defeater.sae.quality import Quality

SAE_FILES = ("cfg.json", "sae_weights.safetensors")
_ORIGIN, _QUALITY, _CHECKPOINT = "training.json", "quality.json", "checkpoint.safetensors"


@dataclass(frozen=True)
class Trained:
    folder: Path
    site: str
    recipe: Recipe
    quality: "Quality"

    def as_json(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "site": self.site, "recipe": self.recipe.model_dump(), **dict(self.quality)}

    def load(self) -> "Dictionary":
        from defeater.sae.loading import read_sae

        return read_sae(self.folder, SAE_FILES, source=str(self.folder))


@dataclass(frozen=True)
class _Order:
    site: str
    recipe: Recipe
    home: Path
    origin: bytes  # all that decides its weights


def train_family(
    backend: Backend, recipes: Sequence[Recipe], sites: Sequence[str], folder: Path, **options: Any
) -> list[Trained]:
    """Every recipe at every site, the first site's first. The options are those of `train_members`."""
    return train_members(backend, [(site, recipe) for site in sites for recipe in recipes], folder, **options)


def train_members(
    backend: Backend,
    members: Sequence[tuple[str, Recipe]],
    folder: Path,
    *,
    model: str,
    weights: str = "",
    task_items: Sequence[Item] = (),
    held_out: AbstractSet[str] = frozenset(),
    base: Path = Path(),
    positions: Positions = "all",
) -> list[Trained]:
    """One SAE for each (site, recipe), each in a folder of its own. A second call resumes, or reuses what is done.

    `model` is the name written into the files. `weights` is a hash that tells that model from others of its name.
    `held_out` has the fingerprints of prompts that must not be trained on.
    `positions` is for pictures: a region of the grid, or some of the steps.
    """
    from defeater.sae.formats.stored import read_config
    from defeater.sae.quality import Quality

    members = [(backend.resolve(site), recipe) for site, recipe in members]
    homes = [inside(folder, f"{_name(site, recipe)}/{_ORIGIN}").parent for site, recipe in members]
    if not members or len(set(homes)) < len(homes):
        raise InputError("the family is empty, or names one SAE twice", "List each site, width and seed once.")
    if len({recipe.data for _, recipe in members}) > 1:
        raise InputError(
            "the family's recipes ask for different text", "Give them the same corpus, tokens and context."
        )
    task_items = [item for item in task_items if not is_held_out(item.prompt, held_out)]
    diet = Diet(members[0][1], task_items, held_out, base, positions)
    data = sha256(json.dumps([diet.identity(), weights, backend.dtype, getattr(backend, "start", None)]).encode())
    orders = []
    for home, (site, recipe) in zip(homes, members, strict=True):
        origin = {"model": model, "site": site, "recipe": recipe.model_dump(exclude={"corpus"}), "data": data}
        orders.append(_Order(site, recipe, home, json_bytes(origin)))
        _refuse_to_overwrite(orders[-1])

    if left := [order for order in orders if not (order.home / _QUALITY).is_file()]:
        _train(backend, left, model, diet)
    return [
        Trained(order.home, order.site, order.recipe, validated(Quality, read_config(order.home / _QUALITY)))
        for order in orders
    ]


def _train(backend: Backend, orders: Sequence[_Order], model: str, diet: Diet) -> None:
    from defeater.backends.diffusion.feed import PictureFeed
    from defeater.backends.language.feed import TextFeed
    from defeater.backends.runtime.buffers import refuse_too_large
    from defeater.sae import family
    from defeater.sae.dictionary import Conventions
    from defeater.sae.quality import Assessor

    sites = list(dict.fromkeys(order.site for order in orders))
    feed = (TextFeed if hasattr(backend, "sample_corpus") else PictureFeed)(cast(Any, backend), sites, diet)
    loss, checking = feed.loss if isinstance(feed, TextFeed) else None, feed.checking()
    assessors = [Assessor(site, rows, backend.has_outliers, loss) for site, rows in zip(sites, checking, strict=True)]
    members = [family.Member(sites.index(order.site), order.recipe, order.home / _CHECKPOINT) for order in orders]
    refuse_too_large(members, checking)

    with ExitStack() as locks:
        for order in orders:
            locks.enter_context(_claim(order))
        label = f"Training {len(orders)} SAEs" if len(orders) > 1 else "Training the SAE"
        with task(label, sum(order.recipe.steps for order in orders)) as advance:
            learners = family.train(members, feed.fills, advance)

        known = Conventions("saelens", "topk", start_token=feed.start_token, context=feed.context, model=model)
        with task("Measuring reconstruction", len(orders)) as advance:
            for order, member, learner in zip(orders, members, learners, strict=True):
                path = order.site.removesuffix(":update")
                sae = learner.dictionary(replace(known, site=path, view="output" if path == order.site else "update"))
                _finish(order.home, sae, assessors[member.site].assess(sae, learner.dead_share()))
                advance(1)


@contextmanager
def _claim(order: _Order) -> Iterator[None]:
    """Keep other processes out of an SAE's folder, and say there what is being trained."""
    order.home.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(order.home.with_name(f".{order.home.name}.lock"), timeout=0).acquire()
    except Timeout:
        raise InputError("another process is training this SAE", "Wait for it, or stop it.", order.home) from None
    with held:
        _refuse_to_overwrite(order)
        write(order.home / _ORIGIN, order.origin)
        yield


def _finish(home: Path, sae: "Dictionary", quality: "Quality") -> None:
    from defeater.sae.formats import saelens

    for name, content in saelens.write(sae).items():
        write(home / name, content)
    # Written last, because it is what marks the SAE as done.
    write(home / _QUALITY, json_bytes(quality.model_dump()))
    (home / _CHECKPOINT).unlink(missing_ok=True)
    staged(home / _CHECKPOINT).unlink(missing_ok=True)


def _name(site: str, recipe: Recipe) -> str:
    place = re.sub(r"[^\w.]", "-", site)
    return f"{place}-{recipe.architecture}-k{recipe.k}-width{recipe.width}-seed{recipe.seed}"


def _refuse_to_overwrite(order: _Order) -> None:
    home = order.home
    if (home / _ORIGIN).is_file() and (home / _ORIGIN).read_bytes() == order.origin:
        return
    if any((home / name).exists() for name in (*SAE_FILES, _QUALITY, _CHECKPOINT)):
        raise InputError(
            "it holds an SAE that was trained with another model, recipe or text",
            f"Train into another folder, or delete this one. Its {_ORIGIN} has its settings.",
            home,
        )
