"""Finding one dictionary's latents and subspaces in another.

Directions are rows `[latent, d]`. Codes are `[row, latent]`, dense or sparse, over the same rows on both sides, which
is all that two layers or two models have in common. No table of all pairs is ever held.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from defeater.errors import InputError

Codes: TypeAlias = np.ndarray | sparse.sparray
UNMATCHED = -1

_PAIRS_AT_ONCE = 2**23
_SHORTLIST = 16


@dataclass(frozen=True)
class Matches:
    """For each latent, its counterpart and how alike they are. One with no positive likeness is `UNMATCHED`, at 0."""

    ids: np.ndarray
    similarity: np.ndarray


@dataclass(frozen=True)
class Split:
    """The latents of a wider dictionary that fire almost only where one parent does, most active first."""

    children: np.ndarray
    containment: np.ndarray  # by child: the share of its firings on which the parent fires too
    coverage: float  # the share of the parent's firings on which some child fires


def by_geometry(directions: np.ndarray, others: np.ndarray, one_to_one: bool = False) -> Matches:
    """By the cosine of decoder rows, which means something only at one site of one model."""
    _refuse_unlike(directions.shape[1], others.shape[1], "coordinates", "Match them by activations instead.")
    directions, others = _unit_rows(directions), _unit_rows(others)
    return _match(lambda some: directions[some] @ others.T, len(directions), len(others), one_to_one)


def by_activations(codes: Codes, others: Codes, one_to_one: bool = False) -> Matches:
    """By the correlation of activations."""
    codes, others = _paired(codes, others)
    (mean, scale), (other_mean, other_scale) = _moments(codes), _moments(others)
    by_row = others.tocsr()

    def correlations(some: slice) -> np.ndarray:
        products = (codes[:, some].T @ by_row).toarray() / codes.shape[0]
        products -= np.outer(mean[some], other_mean)
        products *= scale[some, None]
        products *= other_scale
        return products

    return _match(correlations, codes.shape[1], others.shape[1], one_to_one)


def principal_cosines(directions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The cosines of the principal angles between two spans, largest first. A dimension that one lacks counts as 0."""
    _refuse_unlike(directions.shape[1], others.shape[1], "coordinates", "Match them by activations instead.")
    bases = [linalg.orth(_unit_rows(rows).T.astype(np.float64), rcond=1e-6) for rows in (directions, others)]
    cosines = np.linalg.svd(bases[0].T @ bases[1], compute_uv=False).clip(max=1)
    return np.pad(cosines, (0, max(basis.shape[1] for basis in bases) - len(cosines)))


def canonical_correlations(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The same cosines for two small sets of latents at any sites, from their activations alone."""
    _refuse_unlike(len(codes), len(others), "rows", "Encode the same items with both dictionaries.")
    return principal_cosines((codes - codes.mean(0)).T, (others - others.mean(0)).T)


def splits(parents: Codes, wider: Codes, containment: float = 0.8, min_firings: int = 5) -> list[Split]:
    """For each parent latent, its children. A child belongs to the one parent whose firings best coincide with its own.

    Otherwise a latent that is nearly always on would be everyone's parent.
    """
    parents, wider = ((codes > 0).astype(np.float64) for codes in _paired(parents, wider))
    best = by_activations(wider, parents).ids
    firings = wider.sum(0)
    candidates = np.flatnonzero((best != UNMATCHED) & (firings >= min_firings))
    shares = np.zeros(len(firings))
    shares[candidates] = [_shared(wider, int(child), parents, best[child]) / firings[child] for child in candidates]
    kept = candidates[shares[candidates] >= containment]
    kept = kept[np.lexsort((-firings[kept], best[kept]))]
    families = np.split(kept, np.searchsorted(best[kept], np.arange(1, parents.shape[1])))

    def coverage(parent: int, children: np.ndarray) -> float:
        if not len(children):
            return 0.0
        return float(np.isin(_rows(parents, parent), np.concatenate([_rows(wider, one) for one in children])).mean())

    return [Split(children, shares[children], coverage(parent, children)) for parent, children in enumerate(families)]


def _match(similarities: Callable[[slice], np.ndarray], count: int, others: int, one_to_one: bool) -> Matches:
    # A pairing of whole dictionaries is sought among each latent's nearest few.
    keep = min(others, max(_SHORTLIST, _PAIRS_AT_ONCE // 64 // count)) if one_to_one else 1
    ids, values = np.empty((count, keep), np.intp), np.empty((count, keep))
    step = max(1, _PAIRS_AT_ONCE // others)
    for start in range(0, count, step):
        block = similarities(some := slice(start, start + step))
        ids[some] = block.argmax(1)[:, None] if keep == 1 else block.argpartition(-keep)[:, -keep:]
        values[some] = np.take_along_axis(block, ids[some], 1)
    if one_to_one:
        ids, values = _assign(ids, values, others)
    alike = values[:, 0] > 0
    return Matches(np.where(alike, ids[:, 0], UNMATCHED), np.where(alike, values[:, 0].clip(max=1), 0.0))


def _assign(ids: np.ndarray, values: np.ndarray, others: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairing with the largest total likeness. Each latent also has a way out of its own, worth nothing."""
    count = len(ids)
    ids, values = np.c_[ids, others + np.arange(count)], np.c_[values, np.zeros(count)]
    # Whole costs from 1 up: the solver drops zeros, and can circle for ever on nearly equal fractions.
    costs = np.rint((2 - values) * 2**20)
    rows = np.arange(count, dtype=np.int32).repeat(ids.shape[1])
    graph = sparse.csr_array((costs.ravel(), (rows, ids.ravel().astype(np.int32))), shape=(count, others + count))
    chosen = ids == min_weight_full_bipartite_matching(graph)[1][:, None]
    return ids[chosen][:, None], values[chosen][:, None]


def _unit_rows(directions: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    _refuse_non_finite(lengths)
    return directions / np.where(lengths > 0, lengths, 1)


def _paired(codes: Codes, others: Codes) -> tuple[sparse.csc_array, sparse.csc_array]:
    _refuse_unlike(codes.shape[0], others.shape[0], "rows", "Encode the same items with both dictionaries.")
    pair = sparse.csc_array(codes, dtype=np.float64), sparse.csc_array(others, dtype=np.float64)
    for matrix in pair:
        _refuse_non_finite(matrix.data)
    return pair


def _moments(codes: sparse.csc_array) -> tuple[np.ndarray, np.ndarray]:
    """Each latent's mean, and one over its standard deviation, or 0 if it never varies."""
    mean, square = codes.mean(0), (codes * codes).mean(0)
    variance = square - mean**2
    return mean, np.where(variance > 1e-12 * square, variance, np.inf) ** -0.5


def _rows(codes: sparse.csc_array, latent: int) -> np.ndarray:
    return codes.indices[codes.indptr[latent] : codes.indptr[latent + 1]]


def _shared(codes: sparse.csc_array, latent: int, others: sparse.csc_array, other: int) -> int:
    return int(np.isin(_rows(codes, latent), _rows(others, other)).sum())


def _refuse_unlike(size: int, other: int, what: str, fix: str) -> None:
    if size != other or not size:
        raise InputError(f"one side has {size} {what} and the other {other}", fix)


def _refuse_non_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError("some of the values to match are not finite", "Run the model in float32 or bfloat16.")
