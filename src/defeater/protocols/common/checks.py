"""What freezing refuses in more than one kind of study."""

from typing import TYPE_CHECKING

from defeater.backends.interface import Backend, Readout, Score
from defeater.errors import InputError, blaming
from defeater.progress import log, warn
from defeater.protocols.common import design
from defeater.protocols.running.bench import Bench
from defeater.rules.steering import obstacles
from defeater.study.base import HELD_OUT
from defeater.study.item import Item
from defeater.study.items import refuse_overlap
from defeater.study.language import Function, TextClassifier
from defeater.study.model import Metric
from defeater.study.rule import Rule
from defeater.study.steering import Controls, Steer
from defeater.study.vectors import read_direction

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


def check_site(bench: Bench, declared: str | None) -> str:
    """The canonical name of the declared site, or else of the SAE's own, once the SAE is known to fit it."""
    sae = bench.sae if "sae" in bench.pins else None
    own = sae.conventions.site if sae else None
    if (name := declared or own) is None:
        raise InputError(
            "no site is given, and no SAE file names one", 'Give a module path, such as "transformer.h.8".'
        )
    site = bench.backend.resolve(name)
    if sae is None:
        return site
    check_width(sae, bench.backend, site, "sae.source")
    for note in sae.conventions.notes:
        log.warning("sae: %s", note)
    return site


def check_width(sae: "Dictionary", backend: Backend, site: str, field: str) -> None:
    if sae.d_in != (width := backend.width(site)):
        cause = f"the SAE reads {sae.d_in} coordinates, and {site} has {width}"
        raise InputError(cause, "Name an SAE that was trained at this site of this model.", field=field)


def check_items(bench: Bench, items: dict[str, list[Item]], site: str, steer: Steer, metric: Metric) -> None:
    neutral = design.for_reference(steer)
    scored: list[Readout] = [Score(metric), *([] if design.on_reference(steer) else [design.damage(steer, metric)])]
    uses = dict.fromkeys(("calibration", HELD_OUT), (steer, scored))
    uses["reference"] = neutral, [design.damage(neutral, metric)]
    uses["discovery"] = neutral, []
    warnings = []
    for split, (edit, readouts) in uses.items():
        if split in items and edit.positions is not None:
            with blaming(field=f"items.{split}"):
                warnings += bench.backend.check(items[split], edit.positions, readouts, site)
    warn(warnings + _past_training_context(bench, items[HELD_OUT]))


def _past_training_context(bench: Bench, items: list[Item]) -> list[str]:
    recipe = bench.study.sae.train if bench.study.sae else None
    context = bench.sae.conventions.context if "sae" in bench.pins else recipe.context if recipe else None
    if not context or not hasattr(bench.backend, "chosen"):
        return []
    longest = max(items, key=lambda item: len(item.prompt))
    tokens = len(bench.backend.chosen(longest.prompt, "every"))
    return [f"item {longest.id} has {tokens} tokens, and the SAE is trained on rows of {context}"] * (tokens > context)


def check_positive(bench: Bench, controls: Controls, metric: Metric, site: str, held_out: list[Item]) -> None:
    with blaming(field="controls.positive"):
        if isinstance(controls.positive, str):
            read_direction(bench.base / controls.positive, bench.backend.width(site))
        elif controls.positive:
            pair = [Item(f"positive-{number}", prompt) for number, prompt in enumerate(controls.positive, 1)]
            refuse_overlap({HELD_OUT: held_out, "positive": pair[:1], "negative": pair[1:]})
            bench.backend.check(pair, "all", [], site)
        elif isinstance(metric, TextClassifier | Function):
            raise InputError(
                f"the strict rule needs an edit known to raise the score, and a {metric.kind} score has no gradient",
                'Give two prompts, as positive = ["one that scores high", "one that scores low"], or a vector file.',
            )


def check_size(items: dict[str, list[Item]], steer: Steer, controls: Controls, rule: Rule) -> None:
    assert steer.seeds and controls.count
    admitting, judging = items["calibration"], items[HELD_OUT]
    if design.on_reference(steer):
        admitting, judging = design.reference_halves(items["reference"], rule.name)
    sizes = len(design.units(items[HELD_OUT])), len(design.units(judging)), controls.count, len(steer.seeds)
    for field, cause, fix in obstacles(rule, *sizes):
        halved = " Half of the reference items serve calibration, so write twice that." * (field == "items.reference")
        raise InputError(cause, fix + halved, field=field)
    if rule.name == "strict" and len(design.units(admitting)) < 2:
        raise InputError("one item gives no bound on collateral", "Give two or more.", field="items.calibration")


def check_latents(latents: tuple[int, ...], width: int, sae: "Dictionary | None") -> None:
    for latent in latents:
        if latent >= width:
            fix = f"Choose ids from 0 to {width - 1}, or name the SAE that the id came from."
            raise InputError(
                f"this SAE has {width} latents, so {latent} is not one of them", fix, field="feature.latents"
            )
        if sae and not sae.directions[latent].any():
            raise InputError(f"the direction of latent {latent} is zero", "Choose another.", field="feature.latents")
