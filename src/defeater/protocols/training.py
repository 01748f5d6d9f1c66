"""Training a family of SAEs on any back end, from one pass over the model."""

import json
import re
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from defeater.backends.interface import Backend
from defeater.errors import InputError
from defeater.progress import task
from defeater.record.files import inside, json_bytes, sha256, write
from defeater.study.corpus import Diet, is_held_out
from defeater.study.item import Item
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
    task_items: Sequence[Item] = (),
    held_out: AbstractSet[str] = frozenset(),
    base: Path = Path(),
    positions: Positions = "all",
) -> list[Trained]:
    """One SAE for each (site, recipe), each in a folder of its own. A second call resumes, or reuses what is done.

    `model` is the name written into the files, and `held_out` the fingerprints of prompts that must not be trained on.
    `positions` is for pictures: a region of the grid, or some of the steps.
    """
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
    data = sha256(json.dumps([diet.identity(), backend.dtype, getattr(backend, "start", None)]).encode())
    origins = [
        json_bytes({"model": model, "site": site, "recipe": recipe.model_dump(exclude={"corpus"}), "data": data})
        for site, recipe in members
    ]
    for home, origin in zip(homes, origins, strict=True):
        _refuse_to_overwrite(home, origin)

    if left := [index for index, home in enumerate(homes) if not (home / _QUALITY).is_file()]:
        wanted = [(*members[index], homes[index], origins[index]) for index in left]
        _train(backend, wanted, model, diet)
    return [
        Trained(home, site, recipe, Quality.model_validate_json((home / _QUALITY).read_bytes()))
        for home, (site, recipe) in zip(homes, members, strict=True)
    ]


def _train(backend: Backend, wanted: Sequence[tuple[str, Recipe, Path, bytes]], model: str, diet: Diet) -> None:
    from defeater.backends.feed import PictureFeed, TextFeed
    from defeater.sae import family
    from defeater.sae.dictionary import Conventions
    from defeater.sae.formats import saelens
    from defeater.sae.quality import Assessor

    sites = list(dict.fromkeys(site for site, *_ in wanted))
    kind = TextFeed if hasattr(backend, "sample_corpus") else PictureFeed
    feed = kind(cast(Any, backend), sites, diet)
    loss = feed.loss if isinstance(feed, TextFeed) else None
    checking = zip(sites, feed.checking(), strict=True)
    assessors = [Assessor(site, rows, backend.has_outliers, loss) for site, rows in checking]

    members = [family.Member(sites.index(site), recipe, home / _CHECKPOINT) for site, recipe, home, _ in wanted]
    for _, _, home, origin in wanted:
        write(home / _ORIGIN, origin)
    label = f"Training {len(wanted)} SAEs" if len(wanted) > 1 else "Training the SAE"
    with task(label, sum(member.recipe.steps for member in members)) as advance:
        learners = family.train(members, feed.fills, advance)

    with task("Measuring reconstruction", len(wanted)) as advance:
        for (site, _, home, _), member, learner in zip(wanted, members, learners, strict=True):
            path = site.removesuffix(":update")
            conventions = Conventions(
                "saelens",
                "topk",
                site=path,
                view="output" if path == site else "update",
                start_token=feed.start_token,
                context=feed.context,
                model=model,
            )
            sae = learner.dictionary(conventions)
            quality = assessors[member.site].assess(sae, learner.dead_share())
            for name, content in saelens.write(sae).items():
                write(home / name, content)
            # Written last, because it is what marks the SAE as done.
            write(home / _QUALITY, json_bytes(quality.model_dump()))
            member.checkpoint.unlink(missing_ok=True)
            advance(1)


def _name(site: str, recipe: Recipe) -> str:
    place = re.sub(r"[^\w.]", "-", site)
    return f"{place}-{recipe.architecture}-k{recipe.k}-width{recipe.width}-seed{recipe.seed}"


def _refuse_to_overwrite(home: Path, origin: bytes) -> None:
    if (home / _ORIGIN).is_file() and (home / _ORIGIN).read_bytes() == origin:
        return
    if any((home / name).exists() for name in (*SAE_FILES, _QUALITY, _CHECKPOINT)):
        raise InputError(
            "it holds an SAE that was trained with another model, recipe or text",
            f"Train into another folder, or delete this one. Its {_ORIGIN} has its settings.",
            home,
        )
