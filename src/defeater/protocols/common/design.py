"""What follows from a steering study's declaration alone: its defaults, and where collateral is read."""

from collections.abc import Sequence

from defeater.backends.interface import Damage
from defeater.errors import InputError
from defeater.study.item import Item
from defeater.study.language import Contrast, TextMetric
from defeater.study.model import Metric, ModelSpec
from defeater.study.positions import Span
from defeater.study.rule import Rule
from defeater.study.steering import Controls, Steer

REFERENCE_SEEDS = 2  # the first of the seeds, under which densities are counted


def is_random(metric: Metric) -> bool:
    if isinstance(metric, TextMetric):
        return not isinstance(metric, Contrast) and metric.sampling.temperature > 0
    return True


def resolved_steer(steer: Steer, model: ModelSpec, metric: Metric) -> Steer:
    text = model.kind == "language"
    if text != isinstance(metric, TextMetric):
        kinds = "contrast, words, classifier or function" if text else "clip or image-classifier"
        raise InputError(
            f"a {model.kind} model cannot be scored by {metric.kind!r}", f"Use {kinds}.", field="metric.kind"
        )
    samples_text = text and not isinstance(metric, Contrast)
    positions = ("last" if isinstance(metric, Contrast) else "all") if steer.positions is None else steer.positions
    seeds = steer.seeds or (tuple(range(5)) if is_random(metric) else (0,))
    doses: tuple[float, ...] = (1.0,) if steer.edit == "ablate" else (0.05, 0.1, 0.2, 0.4) if text else (0.5, 1.0, 2.0)
    if text and steer.edit != "ablate" and positions == "last":
        doses += (0.8,)  # one token takes a harder push than a whole prompt does
    collateral = steer.collateral or ("kl" if text else "subject" if metric.kind == "clip" else "pixels")

    if len(set(seeds)) < len(seeds) or (len(seeds) > 1 and not is_random(metric)):
        fix = "List each seed once. A deterministic score takes none: give the items a `stratum` column instead."
        raise InputError("these seeds would count copies of one number as replicates", fix, field="steer.seeds")
    if text != (collateral in ("kl", "loss")):
        fix = 'Use "kl" or "loss" for text, and "subject" or "pixels" for pictures.'
        raise InputError(f"a {model.kind} model has no {collateral!r}", fix, field="steer.collateral")
    if collateral == "loss" and positions == "last":
        fix = 'Use "kl", or edit earlier positions.'
        raise InputError("an edit of the last token cannot change a prompt's loss", fix, field="steer.collateral")
    if steer.reply and not samples_text:
        raise InputError("this metric samples no reply to edit", "Leave it out.", field="steer.reply")
    reply = samples_text and positions in ("all", "every", ()) if steer.reply is None else steer.reply
    if positions == () and not reply:
        raise InputError("no position would be edited", 'Use "last" or "all", or list some.', field="steer.positions")
    filled = {"positions": positions, "reply": reply, "seeds": seeds, "collateral": collateral}
    return steer.model_copy(update=filled | {"doses": tuple(sorted(set(steer.doses or doses)))})


def resolved_controls(controls: Controls, rule: Rule) -> Controls:
    strict = rule.name == "strict"
    return controls.model_copy(
        update={"count": controls.count or (99 if strict else 20), "curtail": controls.curtail and strict}
    )


def on_reference(steer: Steer) -> bool:
    """Whether collateral is read on the reference items, as for text, or on the scored outputs themselves."""
    return steer.collateral in ("kl", "loss")


def for_reference(steer: Steer) -> Steer:
    """The edit as reference items get it. They hold no cue, and no reply is sampled from them."""
    if steer.reply or isinstance(steer.positions, Span):
        return steer.model_copy(update={"positions": "all" if steer.reply else "last", "reply": False})
    return steer


def damage(steer: Steer, metric: Metric) -> Damage:
    assert steer.collateral and steer.positions is not None
    return Damage(steer.collateral, metric, steer.positions)


def reference_halves(items: Sequence[Item], rule: str = "strict") -> tuple[list[Item], list[Item]]:
    """Those that admit a dose and those that judge it. The strict rule deals them out in turn, by whole groups."""
    if rule == "classic":
        return list(items), list(items)
    turn = {unit: number % 2 for number, unit in enumerate(units(items))}
    return [item for item in items if not turn[_unit(item)]], [item for item in items if turn[_unit(item)]]


def units(items: Sequence[Item]) -> list[tuple[str | None, str]]:
    """The independent units: groups, and the items that have none."""
    return list(dict.fromkeys(map(_unit, items)))


def _unit(item: Item) -> tuple[str | None, str]:
    return item.group, "" if item.group else item.id
