"""Gate 5: the unit is found again in other SAEs, with its ordering, its effect and what its grain predicts."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from defeater.rules.bounds import Bound, mean_bound
from defeater.rules.gates.checks import Case, Check, Gate, compare, exact, spread, unmeasured
from defeater.rules.gates.evidence import Invariance, Node, Replicate
from defeater.rules.gates.statistics import Sample, bounded, ranks, share
from defeater.rules.verdict import Result
from defeater.study.gates import Failure, Grain, Thresholds

MIN_SEEDS = 5
MIN_CHILDREN = 2


def invariance(
    evidence: Invariance | None, grain: Grain, models: Sequence[str], thresholds: Thresholds, seed: int
) -> Gate:
    if not evidence or not evidence.replicates:
        return Gate("invariance", _coverage([], models))
    replicates = evidence.replicates
    reference, sample = replicates[0], Sample.whole(len(replicates[0].score), evidence.groups, seed)
    ranked = {node: ranks(part.score) for node, part in _parts(reference).items()}

    orderings: dict[str, Bound | None] = {}
    effects: dict[str, Bound | None] = {}
    failures: dict[str, Failure] = {}
    for replicate in replicates[1:]:
        found = _parts(replicate)
        for node, original in _parts(reference).items():
            case, again = f"{node}{label(replicate)}", found.get(node)
            orderings[case] = bounded(sample.correlation(ranks(again.score), ranked[node])) if again else None
            effects[case] = mean_bound(again.effect - original.effect / 2, evidence.groups) if again else None
            failures[case] = "seed-local" if _setting(replicate) == _setting(reference) else "label only"

    checks = [
        *_coverage(replicates, models),
        compare("invariance.ordering", "ordering", "seed-local", ">=", thresholds.ordering, orderings, failures),
        compare("invariance.effect", "effect, less half the reference's", "seed-local", ">", 0.0, effects, failures),
    ]
    likeness = _likeness(replicates, grain)
    if grain == "circuit":
        checks += _circuit(evidence)
    else:
        pairs = {f"{label(replicates[a])} with {label(replicates[b])}": value for (a, b), value in likeness.items()}
        checks.append(compare("invariance.geometry", "geometry", "seed-local", ">=", thresholds.geometry, pairs))
    if grain == "hierarchy":
        checks += _hierarchy(evidence, thresholds)

    rows = [
        {
            "name": label(replicate),
            **{key: getattr(replicate, key) for key in ("seed", "width", "site", "model")},
            "ordering": spread(orderings.get(label(replicate)) or exact(1.0)),
            "effect": spread(mean_bound(replicate.effect, evidence.groups)),
        }
        for replicate in replicates
    ]
    matrix: list[list[float | None]] = [[1.0 if a is b else None for b in replicates] for a in replicates]
    for (a, b), value in likeness.items():
        matrix[a][b] = matrix[b][a] = value.mean if value else None
    return Gate("invariance", checks, {"invariance": {"replicates": rows, "geometry": matrix}})


def label(replicate: Replicate) -> str:
    return f"seed {replicate.seed}, width {replicate.width}, {replicate.model} {replicate.site}".replace("  ", " ")


def _setting(replicate: Replicate) -> tuple[str, str, int]:
    return replicate.model, replicate.site, replicate.width


def _parts(replicate: Replicate) -> dict[str, Node]:
    """The whole unit and each of its nodes, by the words that lead its label."""
    nodes = {f"node {name} in ": node for name, node in replicate.nodes.items()}
    return {"": Node(replicate.score, replicate.effect), **nodes}


def _coverage(replicates: Sequence[Replicate], models: Sequence[str]) -> list[Check]:
    settings = [_setting(replicate) for replicate in replicates]
    model, site, width = settings[0] if settings else ("", "", 0)
    seeds = len({replicate.seed for replicate in replicates if _setting(replicate) == (model, site, width)})
    covered = {
        "a second width": any(s[:2] == (model, site) and s[2] != width for s in settings),
        "another layer": any(s[0] == model and s[1] != site for s in settings),
        **{other: any(s[0] == other for s in settings) for other in models},
    }
    repeats = (
        Case("SAE seeds", Result.MET, exact(seeds)) if seeds >= MIN_SEEDS else unmeasured(f"{MIN_SEEDS} SAE seeds")
    )
    reach = [Case(name, Result.MET) if present else unmeasured(name) for name, present in covered.items()]
    note = f"Repeated at {', '.join(covered)}." if all(covered.values()) else ""
    return [
        Check("invariance.seeds", "SAE seeds", "seed-local", f"at least {MIN_SEEDS}", MIN_SEEDS, [repeats]),
        Check("invariance.reach", "widths, layers, models", "label only", "each is tried", None, reach, note),
    ]


def _is_wider(replicate: Replicate, reference: Replicate) -> bool:
    return _setting(replicate)[:2] == _setting(reference)[:2] and replicate.width > reference.width


def _likeness(replicates: Sequence[Replicate], grain: Grain) -> dict[tuple[int, int], Bound | None]:
    """For each pair at one site. The coordinates of two layers or models are not comparable."""
    bases = {
        index: None if replicate.basis is None else orthonormal(replicate.basis)
        for index, replicate in enumerate(replicates)
        if grain != "circuit" and not (grain == "hierarchy" and _is_wider(replicate, replicates[0]))
    }
    likeness: dict[tuple[int, int], Bound | None] = {}
    for (a, first), (b, second) in combinations(bases.items(), 2):
        if _setting(replicates[a])[:2] != _setting(replicates[b])[:2]:
            continue
        if first is None or second is None or (grain != "subspace" and max(len(first), len(second)) > 1):
            likeness[a, b] = None
        else:
            likeness[a, b] = exact(overlap(first, second) ** (1 if grain == "subspace" else 0.5))
    return likeness


def orthonormal(rows: np.ndarray) -> np.ndarray:
    """`[rank, d]`: an orthonormal basis of the rows' span."""
    _, sizes, basis = np.linalg.svd(np.atleast_2d(rows).astype(np.float64), full_matrices=False)
    return basis[sizes > 1e-6 * sizes.max(initial=0)]


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """Of two orthonormal bases. Over the smaller rank, any line inside a wide span would score 1."""
    return float(np.square(first @ second.T).sum() / max(len(first), len(second), 1))


def _circuit(evidence: Invariance) -> list[Check]:
    reference = evidence.replicates[0]
    pushed: dict[str, Bound | None] = {} if len(reference.nodes) >= 2 else {"two nodes": None}
    carried: dict[str, Bound | None] = {}
    for replicate in evidence.replicates:
        for name in reference.edges:
            case, edge = f"edge {name} in {label(replicate)}", replicate.edges.get(name)
            pushed[case] = mean_bound(edge.effect, evidence.groups) if edge else None
            carried[case] = mean_bound(edge.effect / 2 - edge.blocked, evidence.groups) if edge else None
    return [
        compare("invariance.edges", "effect of each edge", "label only", ">", 0.0, pushed),
        compare("invariance.paths", "half that effect, less it when blocked", "label only", ">", 0.0, carried),
    ]


def _hierarchy(evidence: Invariance, thresholds: Thresholds) -> list[Check]:
    parent, groups = evidence.parent, evidence.groups
    counts: dict[str, Bound | None] = {}
    nested: dict[str, Bound | None] = {}
    narrower: dict[str, Bound | None] = {}
    for replicate in evidence.replicates:
        if not _is_wider(replicate, evidence.replicates[0]):
            continue
        name, children = label(replicate), replicate.children
        if parent is None or children is None:
            counts[f"children in {name}"] = None
            continue
        counts[f"children in {name}"] = exact(len(children))
        nested[f"some child given the parent in {name}"] = share(children.sum(axis=0) > 0, parent, groups)
        for index, child in enumerate(children, 1):
            nested[f"the parent given child {index} in {name}"] = share(parent, child, groups)
            narrower[f"child {index} given the parent in {name}"] = share(child, parent, groups)
    return [
        compare("invariance.children", "children", "label only", ">=", MIN_CHILDREN, counts),
        compare("invariance.nesting", "children nest in the parent", "label only", ">=", thresholds.nesting, nested),
        compare("invariance.splitting", "each child is narrower", "label only", "<=", thresholds.nesting, narrower),
    ]
