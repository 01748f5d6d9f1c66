"""Planted audits. A false label's latent is one more draw from what any direction does to its metric."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from defeater.rules.audit import default_controls, discoveries
from defeater.rules.effects import Cells, Effects, MeasuredArm
from defeater.rules.worlds.steering import STRICT, Design
from defeater.rules.worlds.world import World

RATE = 0.05
_ITEMS = [str(item) for item in range(Design.items)]
_TRUE_EFFECT = 10.0  # beyond what any direction does


@dataclass(frozen=True)
class Audit:
    labels: int
    true: int
    factors: int  # all metrics are mixtures of this many, so one strong control is strong for many labels
    shared: bool = True

    def _means(self, rng: np.random.Generator, metrics: np.ndarray, latents: int) -> np.ndarray:
        """`[latent, label]`. Most clear the minimum effect, so only controls stand in a false label's way."""
        return 3.0 + 1.5 * rng.standard_normal((latents, self.factors)) @ metrics

    def trial(self, rng: np.random.Generator) -> dict[str, float]:
        metrics = rng.standard_normal((self.factors, self.labels))
        metrics /= np.linalg.norm(metrics, axis=0)
        count = default_controls(self.labels, RATE)
        bank = self._means(rng, metrics, count) if self.shared else rng.normal(3.0, 1.5, (count, self.labels))
        means = self._means(rng, metrics, self.labels).diagonal().copy()
        means[: self.true] = _TRUE_EFFECT
        noise = partial(Design(seeds=1, seed_sd=0.0).noise, rng)
        bank += rng.normal(0.0, np.sqrt(2 / Design.items), bank.shape)  # the mean of that noise over the items

        def cells(values: np.ndarray) -> Cells:
            return Cells(values, _ITEMS, (0,))

        harm, fake, positive = noise(3)
        common = [
            MeasuredArm("planted", "planted", cells(fake)),
            MeasuredArm("positive", "positive", cells(4 + positive)),
            MeasuredArm("zero", "zero", cells(0 * fake)),
        ]
        claims = []
        for mean, controls, ahead, back in zip(means, bank.T, noise(self.labels), noise(self.labels), strict=True):
            feature = MeasuredArm("feature", "feature", cells(mean + ahead), cells(1 + harm))
            reverse = MeasuredArm("reverse", "reverse", cells(back - mean))
            claims.append(Effects([feature, reverse, *common], control_means=controls))
        passed = discoveries(claims, STRICT, self.labels, RATE)
        false = sum(label >= self.true for label in passed)
        power = {"power": (len(passed) - false) / self.true} if self.true else {}
        return {"false discoveries": false / max(len(passed), 1)} | power


_TEN_TRUE = Audit(labels=100, true=10, factors=100)
_NONE_TRUE = Audit(labels=20, true=0, factors=20)

WORLDS = [
    World(name, "audit", "true" if audit.true else "null", description, audit.trial, trials)
    for name, description, audit, trials in [
        ("own controls", "10 of 100 labels are true; controls drawn for each", replace(_TEN_TRUE, shared=False), 100),
        ("shared controls", "the same with one bank", _TEN_TRUE, 100),
        ("shared controls, alike metrics", "all 100 metrics mix the same 3", replace(_TEN_TRUE, factors=3), 100),
        ("too few true", "2 of 100 are true, where 399 controls reach 5", replace(_TEN_TRUE, true=2), 100),
        ("none true", "20 false labels, one bank", _NONE_TRUE, 1000),
        ("none true, alike metrics", "all 20 metrics mix the same 3", replace(_NONE_TRUE, factors=3), 1000),
    ]
]
