"""What a latent fires on."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from defeater.backends.interface import Backend
from defeater.rules.selection import rank
from defeater.study.item import Item
from defeater.study.positions import Positions
from defeater.study.section import Section

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary
    from defeater.sae.observed import Observed

SHOWN = 10  # candidates that are described, and examples from which a latent's top tokens are counted
_EXAMPLES, _MIDDLE_EXAMPLES = 5, 3
_BEFORE, _AFTER = 60, 20  # characters of context
_LATENTS_AT_ONCE = 256


class Example(Section):
    item: str
    before: str  # for a picture, its prompt
    token: str  # for a picture, the place in the grid
    after: str
    activation: float


class Profile(Section):
    latent: int
    density: float  # the share of the positions read where it is active
    tokens: tuple[tuple[str, int], ...]  # where its strongest activations fall, with counts, commonest first
    top: tuple[Example, ...]
    middle: tuple[Example, ...]  # from around the median of its activations, which top examples flatter


def observe(
    backend: Backend, items: Sequence[Item], sites: Sequence[str], positions: Positions, seeds: Sequence[int] = (0,)
) -> "list[Observed]":
    """By site, from one pass over the model."""
    from defeater.sae.observed import Observed

    traces = list(backend.trace(items, sites, positions, seeds))
    return [
        Observed.of([(trace.item, trace.activations[site], trace.labels) for trace in traces], backend.has_outliers)
        for site in range(len(sites))
    ]


def describe(sae: "Dictionary", observed: "Observed", items: Sequence[Item], latents: Sequence[int]) -> list[Profile]:
    profiles = []
    for start in range(0, len(latents), _LATENTS_AT_ONCE):
        ids = latents[start : start + _LATENTS_AT_ONCE]
        positions, z = map(np.concatenate, zip(*observed.latents(sae, ids), strict=True))
        profiles += [_profile(latent, z[:, column], positions, observed, items) for column, latent in enumerate(ids)]
    return profiles


def _profile(latent: int, z: np.ndarray, positions: np.ndarray, observed: "Observed", items: Sequence[Item]) -> Profile:
    order = rank(z, either_sign=False)
    middle = max(_EXAMPLES, len(order) // 2)

    def examples(rows: np.ndarray) -> tuple[Example, ...]:
        return tuple(_example(positions[row], float(z[row]), observed, items) for row in rows)

    return Profile(
        latent=latent,
        density=len(order) / len(z),
        tokens=tuple(Counter(observed.labels[position] for position in positions[order[:SHOWN]]).most_common()),
        top=examples(order[:_EXAMPLES]),
        middle=examples(order[middle : middle + _MIDDLE_EXAMPLES]),
    )


def _example(position: int, activation: float, observed: "Observed", items: Sequence[Item]) -> Example:
    run = int(observed.run_of(np.array(position)))
    item, token = items[observed.items[run]], observed.labels[position]
    rest = "".join(observed.labels[position : observed.bounds[run + 1]])
    if (at := item.prompt.rfind(rest)) < 0:
        before, after = f"{item.prompt[-_BEFORE:]} ", ""
    else:
        before, after = item.prompt[:at][-_BEFORE:], item.prompt[at + len(token) :][:_AFTER]
    return Example(item=item.id, before=before, token=token, after=after, activation=activation)
