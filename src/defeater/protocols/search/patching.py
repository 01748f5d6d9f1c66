"""Finding where a language model carries a difference, by patching whole activations between paired prompts."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np

from defeater.backends.interface import UNSTEERED, Activations, Arm, Backend, Clamp, Score
from defeater.errors import InputError
from defeater.progress import task
from defeater.study.item import Item
from defeater.study.model import Metric
from defeater.study.section import Section

_MOST_PAIRS, _MOST_POSITIONS = 32, 12


class Scan(Section):
    sites: tuple[str, ...]
    positions: tuple[int, ...]  # counted from the end of the prompt
    tokens: tuple[str, ...]  # the commonest at each position
    gap: float  # the items' mean score less their counterparts'
    shares: tuple[tuple[float, ...], ...]  # [site, position]: how much of that gap one patch closes
    pairs: int


def scan(backend: Backend, items: Sequence[Item], counterparts: Sequence[Item], metric: Metric) -> Scan:
    """After each block and at each of the last positions, give the item its counterpart's activation."""
    chosen = np.linspace(0, len(items) - 1, min(len(items), _MOST_PAIRS)).astype(int)
    items, counterparts, sites = [items[n] for n in chosen], [counterparts[n] for n in chosen], _blocks(backend)
    texts = [trace.labels for trace in backend.trace([*items, *counterparts], sites[:1], "every")]
    positions = tuple(range(-min(_MOST_POSITIONS, *map(len, texts)), 0))

    readouts = [Activations(site, positions) for site in sites]
    theirs, *donated = backend.measure(counterparts, [UNSTEERED], [Score(metric), *readouts])
    [scores] = backend.measure(items, [UNSTEERED], [Score(metric)])
    own, gaps = scores.mean(), scores - theirs
    # Shares of a gap that is within its own noise would be huge and mean nothing.
    if not abs(gap := gaps.mean()) > 1e-3 + 2 * gaps.std() / len(items) ** 0.5:
        raise InputError(
            f"items and counterparts differ by {gap:.2g} on the metric, which is too little to locate",
            "Write pairs whose two sides call for different answers.",
        )
    shares = []
    with task("Patching", len(sites)) as advance:
        for site, values in zip(sites, donated, strict=True):
            arms = [Arm(str(at), (Clamp(site, (at,), None, values[0, :, 0, at]),)) for at in positions]
            shares.append((own - backend.measure(items, arms, [Score(metric)])[0].mean((1, 2))) / gap)
            advance(1)
    if not np.isfinite(shares).all():
        raise InputError("a patched score is not finite", "Run the model in float32 or bfloat16.")
    tokens = tuple(Counter(text[at] for text in texts[: len(items)]).most_common(1)[0][0] for at in positions)
    return Scan(
        sites=tuple(sites),
        positions=positions,
        tokens=tokens,
        gap=gap,
        shares=np.array(shares).tolist(),
        pairs=len(items),
    )


def _blocks(backend: Backend) -> list[str]:
    sites = [backend.resolve("blocks.0.hook_resid_post")]
    with suppress(InputError):
        for number in count(1):
            sites.append(backend.resolve(f"blocks.{number}.hook_resid_post"))
    return sites
