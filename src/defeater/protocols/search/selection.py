"""The one selector: it ranks latents on discovery items."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from defeater.backends.interface import UNSTEERED, Backend, Score
from defeater.errors import InputError
from defeater.protocols.search.profiles import SHOWN, Profile, describe, observe
from defeater.rules.selection import Association, Moments, rank
from defeater.study.item import Item
from defeater.study.model import Metric
from defeater.study.positions import Positions, Region
from defeater.study.section import Section
from defeater.study.selection import Selection
from defeater.study.words import any_of

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary
    from defeater.sae.observed import Observed


class Candidate(Profile):
    score: float
    correlation: float
    difference: float  # between its mean activations on the two sides; for a numeric variable, the slope


class Selected(Section):
    """The latents' unit directions, summed by `weights`, point the way that the evidence does."""

    latents: tuple[int, ...]
    weights: tuple[float, ...]
    candidates: tuple[Candidate, ...]  # best first: those chosen, then the runners-up
    searched: int


def select(
    backend: Backend,
    sae: "Dictionary",
    site: str,
    rule: Selection,
    items: Sequence[Item],
    positions: Positions,
    seeds: Sequence[int] = (0,),
    *,
    metric: Metric | None = None,
    shown: int = SHOWN,
) -> Selected:
    """Words are sought all through a text, and other evidence at `positions`. A rule by score needs the `metric`."""
    by_token = bool(rule.words) and hasattr(backend, "tokenize")
    items, values = rule.labelled(items)
    if sae.couples_positions and isinstance(positions, Region):
        # Its latents compete over the whole grid, wherever they are read.
        [observed] = observe(backend, items, [site], Region(steps=positions.steps), seeds)
        inside = np.isin(observed.labels, next(backend.trace(items[:1], [site], positions, seeds[:1])).labels)
        observed = replace(observed, ordinary=observed.ordinary & inside)
    else:
        [observed] = observe(backend, items, [site], "all" if by_token else positions, seeds)
    if by_token:
        return choose(sae, observed, items, rule, None, shown)
    if rule.words:
        pattern = any_of(rule.words)
        values = [float(bool(pattern.search(item.prompt))) for item in items]
    if not rule.score:
        return choose(sae, observed, items, rule, np.array(values), shown)
    if metric is None:
        raise InputError("there is no metric to rank latents by", "Select by `words`, `pairs` or `variable`.")
    [scores] = backend.measure(items, [UNSTEERED], [Score(metric)], seeds)
    return choose(sae, observed, items, rule, scores[0], shown)


def choose(
    sae: "Dictionary",
    observed: "Observed",
    items: Sequence[Item],
    rule: Selection,
    values: np.ndarray | None,
    shown: int = SHOWN,
) -> Selected:
    """The rule on activations in hand. `values` is `[item]` or `[item, seed]`, or None to mark the rule's words."""
    association = _on_words(sae, observed, rule.words) if values is None else _on_items(sae, observed, values)
    lengths = sae.directions.norm(dim=1).cpu().numpy()
    scores = association.scores(rule.by or ("correlation" if rule.words else "difference"), lengths)
    order = rank(np.where(lengths > 0, scores, 0), either_sign=bool(rule.variable or rule.score))
    if len(order) < rule.count:
        raise InputError(
            f"{len(order)} latents go with this evidence, and the rule asks for {rule.count}",
            "Lower `count`, or give more discovery items.",
        )
    chosen = order[: rule.count]
    candidates = [
        Candidate(
            **dict(profile),
            score=scores[profile.latent],
            correlation=association.correlation[profile.latent],
            difference=association.slope[profile.latent],
        )
        for profile in describe(sae, observed, items, order[: max(shown, rule.count)].tolist())
    ]
    weights = (association.slope * lengths)[chosen]
    weights /= np.abs(weights).max()
    return Selected(latents=chosen.tolist(), weights=weights.tolist(), candidates=tuple(candidates), searched=sae.width)


def _on_items(sae: "Dictionary", observed: "Observed", values: np.ndarray) -> Association:
    moments, by_run = Moments(), values[observed.items] if values.ndim == 1 else values.ravel()
    for runs, means in observed.means(sae):
        moments.add(means, by_run[runs])
    return moments.association()


def _on_words(sae: "Dictionary", observed: "Observed", words: Sequence[str]) -> Association:
    marked, pattern = np.zeros(len(observed.labels)), any_of(words)
    for start, stop in zip(observed.bounds, observed.bounds[1:], strict=False):
        ends = np.cumsum([len(label) for label in observed.labels[start:stop]])
        for found in pattern.finditer("".join(observed.labels[start:stop])):
            # The word's last token, because before that the model cannot know which word it is reading.
            marked[start + np.searchsorted(ends, found.end())] = 1
    if not marked[observed.ordinary].any():
        raise InputError(
            f"none of the words {list(words)} occurs in the discovery items, past a prompt's first token",
            "Add discovery items that use them.",
        )
    moments = Moments()
    for positions, z in observed.latents(sae):
        moments.add(z, marked[positions])
    return moments.association()
