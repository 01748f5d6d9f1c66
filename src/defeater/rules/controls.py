"""Which latents serve as controls: those that fire about as often as the feature."""

from collections.abc import Iterable, Sequence

import numpy as np


def control_pool(density: np.ndarray, feature_density: float, excluded: Iterable[int], count: int) -> np.ndarray:
    """The ids, in order, of live latents within a factor of two in density, or else of the `2 * count` nearest."""
    density = np.asarray(density, dtype=np.float64)
    live = np.setdiff1d(np.flatnonzero(density > 0), list(excluded))
    near = live[(density[live] >= feature_density / 2) & (density[live] <= 2 * feature_density)]
    if len(near) >= count:
        return near
    distance = density[live]
    if feature_density > 0:
        # Rounded, so that a third and three times the density tie, and the lower id wins.
        distance = np.abs(np.log(distance / feature_density)).round(12)
    return np.sort(live[np.argsort(distance, kind="stable")[: 2 * count]])


def draw_controls(
    density: np.ndarray, feature_density: float, excluded: Iterable[int], count: int, seed: int
) -> list[int] | None:
    """`count` latents in their sealed order, or None if too few are live."""
    pool = control_pool(density, feature_density, excluded, count)
    if len(pool) < count:
        return None
    return np.random.default_rng(seed).choice(pool, size=count, replace=False).tolist()


def draw_bank(
    density: np.ndarray, latents: Sequence[int], excluded: Sequence[Iterable[int]], count: int, seed: int
) -> tuple[list[int], list[np.ndarray | None]]:
    """One bank of controls for many latents, in sealed order, and the places in it of each latent's own controls.

    The dictionary is shuffled once, and each latent takes the first `count` of its own pool. So each gets a fair draw
    at its own density, and latents of like density get the same controls.
    """
    order = np.random.default_rng(seed).permutation(len(density))
    rank = np.argsort(order)
    pools = (control_pool(density, density[latent], out, count) for latent, out in zip(latents, excluded, strict=True))
    drawn = [np.sort(rank[pool])[:count].copy() if len(pool) >= count else None for pool in pools]
    used = np.zeros(len(density), dtype=bool)
    for ranks in drawn:
        used[[] if ranks is None else ranks] = True
    place = np.cumsum(used) - 1
    return order[used].tolist(), [None if ranks is None else place[ranks] for ranks in drawn]
