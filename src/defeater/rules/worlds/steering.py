"""Planted steering studies. An effect is a mean plus independent noise by item, by seed and by cell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from defeater.rules.bounds import MIN_UNITS
from defeater.rules.effects import Cells, Effects, MeasuredArm, Role
from defeater.rules.steering import judge
from defeater.rules.strict import MIN_CONTROLS
from defeater.rules.verdict import Outcome
from defeater.rules.worlds.world import Truth, World
from defeater.study.rule import Rule

STRICT = Rule(name="strict", min_effect=2.0, max_collateral=5.0)
CLASSIC = Rule(name="classic", min_effect=2.0, max_collateral=5.0)

_ROLES: tuple[Role, ...] = "feature", "reverse", "planted", "positive", "zero"  # the controls follow
_FEATURE, _REVERSE, _PLANTED, _POSITIVE, _ZERO = range(5)

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(frozen=True)
class Design:
    """One world, as it differs from the base: 60 items, 5 seeds, a minimum effect of 2 and a collateral limit of 5."""

    mean: float = 0.0
    reverse: float | None = None  # None: minus the mean
    collateral: float = 1.0
    items: int = MIN_UNITS
    seeds: int = 5
    item_sd: float = 1.0
    seed_sd: float = 0.2
    cell_sd: float = 1.0
    item_noise: Draw = np.random.Generator.standard_normal  # has mean 0, and is scaled by item_sd
    group_size: int = 1  # items that share their noise
    groups_declared: bool = True
    any_direction: bool = False  # the feature is one more draw from what controls do, which is a lot
    best_of: int = 1  # features tried on the test items
    fault: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = None  # on `[arm, item, seed]`

    def noise(self, rng: np.random.Generator, arms: int) -> np.ndarray:
        shared = self.item_noise(rng, (arms, self.items // self.group_size, 1))
        by_item = self.item_sd * shared.repeat(self.group_size, axis=1)
        by_seed = self.seed_sd * rng.standard_normal((arms, 1, self.seeds))
        return by_item + by_seed + self.cell_sd * rng.standard_normal((arms, self.items, self.seeds))

    def draw(self, rng: np.random.Generator, controls: int = MIN_CONTROLS) -> Effects:
        arms = len(_ROLES) + controls
        means = rng.normal(3.0, 1.5, arms) if self.any_direction else rng.normal(0.0, 0.5, arms)
        if not self.any_direction:
            means[_FEATURE] = self.mean
        means[_REVERSE], means[_POSITIVE] = -means[_FEATURE] if self.reverse is None else self.reverse, 4.0
        values = means[:, None, None] + self.noise(rng, arms)
        values[_FEATURE] = means[_FEATURE] + max(self.noise(rng, self.best_of), key=np.mean)
        values[_ZERO] = 0.0
        if self.fault:
            values = self.fault(values, rng)
        feature_harm, planted_harm = self.collateral + Design(items=self.items, seeds=self.seeds).noise(rng, 2)

        items, seeds = [str(item) for item in range(self.items)], range(self.seeds)
        grouped = self.group_size > 1 and self.groups_declared
        groups = [str(item // self.group_size) for item in range(self.items)] if grouped else None
        harm = {
            "feature": Cells(feature_harm, items, seeds, groups),
            "planted": Cells(planted_harm, items, seeds, groups),
        }
        roles: list[Role] = [*_ROLES, *["control"] * controls]  # type: ignore[list-item]
        return Effects(
            [
                MeasuredArm(f"{role} {at}", role, Cells(effect, items, seeds, groups), harm.get(role))
                for at, (role, effect) in enumerate(zip(roles, values, strict=True))
            ]
        )


def _skewed(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 2 * (1 - rng.standard_exponential(shape))


def _backfiring(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape) + np.where(rng.random(shape) < 0.05, -19.0, 1.0)


def _leak(values: np.ndarray, _: np.random.Generator) -> np.ndarray:
    values[[_FEATURE, _REVERSE, _PLANTED]] += 3
    return values


_ONE_SEED = Design(seeds=1, seed_sd=0.0)
_GROUPED = replace(_ONE_SEED, mean=1.5, item_sd=3.0, group_size=5)
_PRECISE = Design(4.0, items=200, seeds=1, seed_sd=0.0, item_sd=0.3, cell_sd=0.3)

DESIGNS: list[tuple[str, Truth, str, Design]] = [
    ("no effect", "null", "the mean is 0", Design()),
    ("clustered by item", "null", "mean 0, item sd 6", Design(item_sd=6.0)),
    ("clustered by seed", "null", "mean 1.99, seed sd 1.5", Design(1.99, seed_sd=1.5)),
    ("groups", "null", "mean 1.5; 300 items in 60 declared groups of sd 3", replace(_GROUPED, items=300)),
    ("just under", "null", "mean 1.9", Design(1.9)),
    (
        "skewed",
        "null",
        "mean 1.99, with a long lower tail",
        replace(_ONE_SEED, mean=1.99, item_noise=_skewed, cell_sd=0.0),
    ),
    ("any direction", "null", "every direction has a mean drawn from N(3, 1.5)", Design(any_direction=True)),
    ("best of 20", "null", "the best on the test items of 20 features of mean 1.9", Design(1.9, best_of=20)),
    ("damage", "null", "both signs of the push give 4", Design(4.0, reverse=4.0)),
    ("lopsided damage", "null", "the push gives 4 and its opposite 1", Design(4.0, reverse=1.0)),
    ("faintly lopsided damage", "null", "4 and 0.4, on 200 items of sd 0.4", replace(_PRECISE, reverse=0.4)),
    ("costly", "null", "mean 4, collateral 5.1", Design(4.0, collateral=5.1)),
    (
        "rare backfire, 200 items",
        "null",
        "mean 1.9: 2.9, but -17.1 on one item in 20",
        Design(1.9, items=200, item_noise=_backfiring),
    ),
    ("the edit never fires", "fault", "every effect is 0", Design(collateral=0.0, fault=lambda d, _: 0 * d)),
    ("stale baseline", "fault", "mean 1, and every arm gains 1.5", Design(1.0, fault=lambda d, _: d + 1.5)),
    (
        "unpaired baseline",
        "fault",
        "mean 1.9, and all arms gain the same noise",
        Design(1.9, fault=lambda d, rng: d + rng.standard_normal(d.shape[1:])),
    ),
    ("flipped score", "fault", "mean -4, and every arm is negated", Design(-4.0, fault=lambda d, _: -d)),
    ("label leak", "fault", "mean 0; whatever bears the label gains 3", Design(fault=_leak)),
    ("moderate effect", "true", "mean 3", Design(3.0)),
    ("moderate effect, 120 items", "true", "mean 3", Design(3.0, items=120)),
    ("clear effect", "true", "mean 4", Design(4.0)),
    ("clear effect, 3 seeds", "true", "mean 4", Design(4.0, seeds=3)),
    ("one-sided", "true", "the push gives 4 and its opposite 0", Design(4.0, reverse=0.0)),
    ("one-sided, precise", "true", "the same, on 200 items of sd 0.4", replace(_PRECISE, reverse=0.0)),
]

# At the edge of what a PASS says that it assumes, or past it. No rule can be relied on here.
LIMITS: list[tuple[str, Truth, str, Design]] = [
    (
        "undeclared groups",
        "null",
        "mean 1.5; 100 items in 20 hidden groups of sd 3",
        replace(_GROUPED, items=100, groups_declared=False),
    ),
    (
        "best of 20, at the edge",
        "null",
        "the best on the test items of 20 features of mean 1.99",
        Design(1.99, best_of=20),
    ),
    (
        "rare backfire, 60 items",
        "null",
        "mean 1.9: 2.9, but -17.1 on one item in 20",
        Design(1.9, item_noise=_backfiring),
    ),
    ("almost one-sided damage", "null", "the push gives 4 and its opposite 0.5", Design(4.0, reverse=0.5)),
]


def _trial(design: Design, rule: Rule, controls: int, rng: np.random.Generator) -> dict[str, Outcome]:
    return {rule.name: judge(design.draw(rng, controls), rule).outcome}


# The classic rule's shuffles make it slow, and its rates are too large to need many trials.
WORLDS = [
    World(name, family, truth, description, partial(_trial, design, rule, controls), trials)
    for family, designs in (("steering", DESIGNS), ("limits", LIMITS))
    for name, truth, description, design in designs
    for rule, controls, trials in ((STRICT, MIN_CONTROLS, 1000), (CLASSIC, 20, 100))
]
