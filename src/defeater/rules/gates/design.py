"""The sizes below which a chord study could never pass, for `freeze` to check."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from defeater.rules import steering
from defeater.rules.bounds import ALPHA
from defeater.rules.gates.convergence import FACETS, MIN_INDICATORS
from defeater.rules.gates.doses import MIN_DOSES
from defeater.rules.gates.invariance import MIN_SEEDS
from defeater.rules.gates.statistics import MIN_CELL
from defeater.study.gates import Thresholds
from defeater.study.rule import Rule


@dataclass(frozen=True)
class Design:
    """Counts on the held-out items. All but `items` count a group of items once."""

    items: int
    units: int
    indicators: int
    opposed: Mapping[str, tuple[int, int]]  # by rival: where it agrees with the target, and where it is opposed
    facets: Mapping[str, Mapping[str, int]]  # by facet and level
    mentions: tuple[int, int]  # where the words are relevant, and where they are not
    doses: int  # magnitudes, each of which runs in both directions
    controls: int
    collateral_units: int
    seeds: int  # of SAEs at the reference width and site
    widths: int
    sites: int


def min_items(thresholds: Thresholds) -> int:
    """With fewer, absorption is left open even if no clear case is silent."""
    return 4 * math.ceil(math.log(ALPHA) / math.log(1 - thresholds.absorption))


def obstacles(design: Design, thresholds: Thresholds) -> list[tuple[str, str, str]]:
    """As (field, cause, fix)."""
    sizes = [
        ("indicators", "convergence", design.indicators, MIN_INDICATORS, "indicators"),
        ("items", "convergence", design.items, min_items(thresholds), "held-out items"),
        *(("items", "convergence", len(design.facets.get(f, ())), 2, f"levels of {f}") for f in FACETS),
        *(
            ("items", "convergence", count, MIN_CELL, f"independent held-out items in {facet} {level!r}")
            for facet, levels in design.facets.items()
            for level, count in levels.items()
        ),
        *(
            ("items", "convergence", count, MIN_CELL, f"independent held-out items whose words are {side}")
            for side, count in zip(("relevant", "present but irrelevant"), design.mentions, strict=True)
        ),
        ("rivals", "discrimination", len(design.opposed), 1, "rivals"),
        *(
            ("rivals", "discrimination", count, MIN_CELL, f"independent held-out items where {rival} {relation}")
            for rival, counts in design.opposed.items()
            for relation, count in zip(("agrees with the target", "is opposed to the target"), counts, strict=True)
        ),
        ("steer.doses", "intervention", design.doses, MIN_DOSES, "doses"),
        ("sae.seeds", "invariance", design.seeds, MIN_SEEDS, "SAE seeds"),
        ("sae.widths", "invariance", design.widths, 2, "SAE widths"),
        ("sae.sites", "invariance", design.sites, 2, "layers"),
    ]
    short = [
        (field, f"the {gate} gate cannot pass with {have} {what}", f"Give it at least {need}.")
        for field, gate, have, need, what in sizes
        if have < need
    ]
    rule = Rule(min_effect=thresholds.effect, max_collateral=thresholds.max_collateral)
    return short + steering.obstacles(rule, design.units, design.collateral_units, design.controls, seeds=1)
