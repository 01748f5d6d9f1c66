"""How often the rules pass planted worlds, with the Monte-Carlo error of each rate."""

import math
import multiprocessing
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from defeater.errors import InputError, nearest
from defeater.progress import task
from defeater.rules.bounds import share_bound, t_quantile
from defeater.rules.verdict import Outcome
from defeater.rules.worlds import audit, gates, steering

WORLDS = [*steering.WORLDS, *gates.WORLDS, *audit.WORLDS]
_TAIL = 0.025  # on each side: 95% intervals
_PIECES = 10  # of each world, so that the workers finish together

Results = dict[str, list[Outcome | float]]


def _trials(at: int, seed: int, trials: range) -> Results:
    world, results = WORLDS[at], defaultdict(list)
    for trial in trials:
        # A stream for each trial, so that no rate depends on the workers or on which other worlds are run.
        rng = np.random.default_rng([seed, zlib.crc32(world.name.encode()), trial])
        for key, result in world.trial(rng).items():
            results[key].append(result)
    return results


def _pass_rate(outcomes: list[Outcome | float]) -> dict[str, Any]:
    counts = Counter(outcomes)
    bound = share_bound(counts[Outcome.PASS], len(outcomes), _TAIL)
    shares = {outcome.value: counts[outcome] / len(outcomes) for outcome in Outcome}
    return {"pass_rate": bound.mean, "lower": bound.lower, "upper": bound.upper, "outcomes": shares}


def _mean_share(shares: list[Outcome | float]) -> dict[str, Any]:
    values = np.array(shares, dtype=float)
    if np.isin(values, (0, 1)).all():
        bound = share_bound(int(values.sum()), len(values), _TAIL)
        return {"rate": bound.mean, "lower": bound.lower, "upper": bound.upper}
    mean, half = float(values.mean()), t_quantile(len(values) - 1, _TAIL) * values.std(ddof=1) / math.sqrt(len(values))
    return {"rate": mean, "lower": max(0.0, mean - half), "upper": min(1.0, mean + half)}


def _chosen(only: Sequence[str]) -> list[int]:
    families = list(dict.fromkeys(world.family for world in WORLDS))
    known = [*families, *(world.name for world in WORLDS)]
    for name in only:
        if name not in known:
            fix = f"{nearest(name, known)}Name a world, or one of the families {', '.join(families)}."
            raise InputError(f"there is no world or family {name!r}", fix, field="--only")
    return [at for at, world in enumerate(WORLDS) if not only or {world.name, world.family} & set(only)]


def error_rates(scale: float = 1.0, seed: int = 0, only: Sequence[str] = ()) -> dict[str, Any]:
    """Run every world, or the named worlds and families, for `scale` times its usual number of trials."""
    if not 0 < scale <= 1000:
        raise InputError(f"{scale} is not between 0 and 1000", "1 is the default size.", field="--scale")
    sizes = {at: max(2, round(WORLDS[at].trials * scale)) for at in _chosen(only)}
    jobs = [(at, seed, range(piece, size, _PIECES)) for at, size in sizes.items() for piece in range(_PIECES)]
    results: dict[tuple[int, str], list[Outcome | float]] = defaultdict(list)
    with (
        task("Simulating", len(jobs)) as advance,
        ProcessPoolExecutor(min(os.cpu_count() or 1, 8), multiprocessing.get_context("spawn")) as pool,
    ):
        for (at, *_), piece in zip(jobs, pool.map(_trials, *zip(*jobs, strict=True)), strict=True):
            for key, values in piece.items():
                results[at, key] += values
            advance(1)
    document: dict[str, Any] = {"seed": seed, "scale": scale, "worlds": [], "limits": [], "audits": []}
    for (at, key), values in results.items():
        world = WORLDS[at]
        row = {"name": world.name, "description": world.description, "trials": len(values)}
        if isinstance(values[0], Outcome):
            document["limits" if world.family == "limits" else "worlds"].append(
                row | {"family": world.family, "truth": world.truth, "rule": key} | _pass_rate(values)
            )
        else:
            document["audits"].append(row | {"measure": key} | _mean_share(values))
    return document
