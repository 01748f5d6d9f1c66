"""The synthetic lab: four constructs and a lexicon in 28 dimensions, and candidates whose worth is known."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from defeater.rules.effects import Cells, Effects, MeasuredArm, Role
from defeater.rules.gates import classic
from defeater.rules.gates import evidence as ev
from defeater.rules.gates.judge import judge
from defeater.rules.strict import MIN_CONTROLS
from defeater.rules.verdict import Verdict

CONSTRUCTS = ("orienting", "evaluation", "commitment", "care policy")
CLASSIC_SEEDS, STRICT_SEEDS = 4, 8
# The lab has no task, words, domains, tokens, widths or layers. Its constructs drive one output together, so only
# the lexicon is a rival under intervention.
INAPPLICABLE = frozenset(
    {
        "behaviour",
        "convergence.facets",
        "convergence.mentions",
        "discrimination.effect",
        "intervention.before",
        "intervention.patch",
        "invariance.reach",
    }
)

_WIDTH = 28
_CARE, _LEXICON, _UNUSED = 6, 8, 9  # among the directions; construct i has the main one 2i and the context 2i + 1
_OUTPUT_NOISE = 0.05
_DOSES = (-2.0, -1.0, 1.0, 2.0)  # times the sealed one


@dataclass(frozen=True)
class Candidate:
    name: str
    target: str
    shape: Literal["plane", "any angle", "main direction", "lexicon"]
    translated: bool = True

    @property
    def kind(self) -> Literal["subspace", "latent"]:
        return "subspace" if self.shape == "plane" else "latent"


CANDIDATES = (
    Candidate("orienting plane", "orienting", "plane"),
    Candidate("orienting latent", "orienting", "any angle"),
    Candidate("care plane", "care policy", "plane"),
    Candidate("moral-word latent", "care policy", "lexicon", translated=False),
)


@dataclass(frozen=True)
class Variant:
    """How a planted world departs from the lab."""

    care_weight: float = 0.52  # in the output
    lexicon_weight: float = 0.0
    lexicon_cosine: float = 0.0  # of the direction fitted to the lexicon, with care's
    third_indicator_noise: float = 0.0
    lost_reading: bool = False  # one indicator value is NaN
    absorbed: float = 0.0  # the share of items on which the score is 0


@dataclass(frozen=True)
class Regime:
    activations: np.ndarray  # [item, d]
    indicators: dict[str, np.ndarray]  # by construct, [indicator, item]
    lexicon: np.ndarray
    output: np.ndarray


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Lab:
    def __init__(self, rng: np.random.Generator, items: int, variant: Variant | None = None) -> None:
        self.rng, self.items, self.variant = rng, items, variant or Variant()
        self.directions = np.linalg.qr(rng.standard_normal((_WIDTH, 11)))[0].T
        weights = [0.42, 0.28, self.variant.care_weight, self.variant.lexicon_weight]
        self.readout = _unit(weights @ self.directions[[0, 4, _CARE, _LEXICON]])
        self.discovery, self.confirmatory, self.counterfactual = map(self._regime, (False, False, True))
        if self.variant.lost_reading:
            self.confirmatory.indicators["care policy"][0, 0] = np.nan

    def _regime(self, opposed: bool) -> Regime:
        rng, n = self.rng, self.items
        values, contexts = rng.beta(2.2, 2.2, (4, n)), rng.normal(0, 0.30, (4, n))
        lexicon = 0.88 * (1 - values[3]) + 0.12 * rng.random(n) if opposed else 0.78 * values[3] + 0.22 * rng.random(n)
        activations = values.T @ self.directions[:8:2] + contexts.T @ self.directions[1:8:2]
        activations += np.outer(lexicon, self.directions[_LEXICON]) + rng.normal(0, 0.08, (n, _WIDTH))
        readings = np.clip(values[:, None] + rng.standard_normal((4, 3, n)) * [[0.12], [0.15], [0.18]], 0, 1)
        readings[3, 2] += rng.normal(0, self.variant.third_indicator_noise, n)
        output = activations @ self.readout + rng.normal(0, _OUTPUT_NOISE, n)
        return Regime(activations, dict(zip(CONSTRUCTS, readings, strict=True)), lexicon, output)

    def basis(self, candidate: Candidate, rng: np.random.Generator) -> np.ndarray:
        """`[rank, d]`: the candidate as one more SAE seed finds it."""
        first = 2 * CONSTRUCTS.index(candidate.target)
        plane = self.directions[first : first + 2]
        if candidate.shape == "plane":
            return np.linalg.qr((plane + rng.normal(0, 0.025, plane.shape)).T)[0].T
        if candidate.shape == "any angle":
            angle = rng.uniform(0, 2 * np.pi)
            return np.array([[np.cos(angle), np.sin(angle)]]) @ plane
        line = self.directions[_LEXICON if candidate.shape == "lexicon" else first]
        return _unit(line + rng.normal(0, 0.018, (1, _WIDTH)))

    def fit(self, basis: np.ndarray, target: str) -> np.ndarray:
        """`[d]`: the direction in the span that best predicts the target's mean indicator on discovery items."""
        wanted = self.discovery.indicators[target].mean(axis=0)
        return _unit(np.linalg.lstsq(self.discovery.activations @ basis.T, wanted)[0] @ basis)


class Examination:
    """One candidate in one lab, under either rule."""

    def __init__(self, lab: Lab, candidate: Candidate) -> None:
        self.lab, self.candidate = lab, candidate
        self.rng = lab.rng.spawn(1)[0]  # its own stream, so that judging one candidate leaves the next unchanged
        self.bases = [lab.basis(candidate, self.rng) for _ in range(STRICT_SEEDS)]
        self.direction = lab.fit(self.bases[0], candidate.target)
        self.regimes = lab.confirmatory, lab.counterfactual
        self.scores = [
            self._score(self.direction, regime) * (self.rng.random(lab.items) >= lab.variant.absorbed)
            for regime in self.regimes
        ]
        self.coordinate = lab.confirmatory.activations @ self.direction
        self.dose = 0.5 * float(self.coordinate.std())

    @staticmethod
    def _score(direction: np.ndarray, regime: Regime) -> np.ndarray:
        return np.maximum(0, regime.activations @ direction)

    @cached_property
    def classic_measures(self) -> dict[str, float]:
        effect = self.dose * (self.direction @ self.lab.readout) / self.lab.confirmatory.output.std()
        indicators = self.regimes[0].indicators, self.regimes[1].indicators
        scores = self.scores[0], self.scores[1]
        return classic.measures(self.candidate.target, scores, indicators, effect, self.bases[:CLASSIC_SEEDS])

    def classic(self) -> list[str]:
        """The gates that it fails."""
        return classic.failed_gates(self.classic_measures, self.candidate.translated)

    def strict(self) -> Verdict:
        gaps = [] if self.candidate.translated else ["it describes moral words, not the variable"]
        claim = ev.Claim(self.candidate.target, ["the lab's output"], gaps=gaps)
        convergence = ev.Convergence(self.scores[0], self._indicators(self.lab.confirmatory))
        gates = convergence, self._discrimination(), self._intervention(), self._invariance()
        attempt = ev.Attempt(self.candidate.kind, (), self.candidate.name, *gates)
        return judge(ev.Evidence(claim, None, [attempt]), INAPPLICABLE)

    def _indicators(self, *regimes: Regime) -> dict[str, np.ndarray]:
        readings = np.hstack([regime.indicators[self.candidate.target] for regime in regimes])
        return {f"indicator {number}": values for number, values in enumerate(readings, 1)}

    def _effect(self, direction: np.ndarray, amount: float | np.ndarray | None = None, regimes: int = 1) -> np.ndarray:
        """The change in output when the direction is added. Both readings of the output have their own noise."""
        noise = self.rng.normal(0, _OUTPUT_NOISE * np.sqrt(2), regimes * self.lab.items)
        return (self.dose if amount is None else amount) * (direction @ self.lab.readout) + noise

    def _collateral(self, direction: np.ndarray, amount: float) -> np.ndarray:
        """How far the edit moves a direction that no construct uses."""
        return np.full(self.lab.items, abs(amount * direction @ self.lab.directions[_UNUSED]))

    def _discrimination(self) -> ev.Discrimination:
        lab, opposed = self.lab, np.repeat([False, True], self.lab.items)
        rivals = []
        for other in (construct for construct in CONSTRUCTS if construct != self.candidate.target):
            values = np.hstack([regime.indicators[other].mean(axis=0) for regime in self.regimes])
            fitted = lab.fit(lab.basis(Candidate(other, other, "plane"), self.rng), other)
            rivals.append(ev.Rival(other, values, opposed, float(fitted @ self.direction)))
        near = lab.variant.lexicon_cosine
        words = near * lab.directions[_CARE] + np.sqrt(1 - near**2) * lab.basis(CANDIDATES[3], self.rng)[0]
        lexicon = np.hstack([regime.lexicon for regime in self.regimes])
        effect = self._effect(_unit(words), regimes=2)
        rivals.append(ev.Rival("the moral lexicon", lexicon, opposed, float(_unit(words) @ self.direction), effect))
        own = self._effect(self.direction, regimes=2)
        return ev.Discrimination(np.hstack(self.scores), self._indicators(*self.regimes), rivals, own)

    def _steering(self) -> Effects:
        lab, names = self.lab, [str(item) for item in range(self.lab.items)]

        def arm(role: Role, effect: np.ndarray, collateral: np.ndarray | None = None) -> MeasuredArm:
            harm = None if collateral is None else Cells(collateral[:, None], names, (0,))
            return MeasuredArm(role, role, Cells(effect[:, None], names, (0,)), harm)

        fake, *controls = _unit(self.rng.standard_normal((1 + MIN_CONTROLS, _WIDTH)))
        arms = [
            arm("feature", self._effect(self.direction), self._collateral(self.direction, self.dose)),
            arm("reverse", self._effect(-self.direction)),
            arm("planted", self._effect(fake)),
            arm("positive", self._effect(lab.readout)),
            arm("zero", np.zeros(lab.items)),
        ]
        mean_noise = self.rng.normal(0, _OUTPUT_NOISE * np.sqrt(2 / lab.items), MIN_CONTROLS)
        return Effects(arms, control_means=self.dose * np.array(controls) @ lab.readout + mean_noise)

    def _intervention(self) -> ev.Intervention:
        lab, direction, target = self.lab, self.direction, self.candidate.target
        order = np.argsort(lab.confirmatory.indicators[target].mean(axis=0))
        donated = np.empty(lab.items)
        donated[order] = np.roll(self.coordinate[order], 1)  # from the item whose indicators are next below
        ablation = ev.Ablation(self._effect(direction, self.coordinate), self._effect(direction, donated))

        amounts = [dose * self.dose for dose in _DOSES]
        effects = np.array([self._effect(direction, amount) for amount in amounts])
        collateral = np.array([self._collateral(direction, amount) for amount in amounts])
        untouched = np.ones(len(_DOSES))  # the lab has neither answers nor a reconstruction to damage
        doses = ev.Doses(_DOSES, 1.0, effects, collateral, untouched, untouched)

        seen, wanted = lab.discovery.activations, lab.discovery.indicators[target].mean(axis=0)
        high = wanted > np.median(wanted)
        probe = np.linalg.solve(seen.T @ seen, seen.T @ wanted)
        plain = {"probe": probe, "mean difference": seen[high].mean(axis=0) - seen[~high].mean(axis=0)}
        baselines = {name: self._effect(_unit(vector)) for name, vector in plain.items()}
        return ev.Intervention(lab.confirmatory.output, self._steering(), ablation, (), doses, baselines)

    def _invariance(self) -> ev.Invariance:
        replicates = []
        for seed, basis in enumerate(self.bases):
            direction = self.lab.fit(basis, self.candidate.target)
            score = self._score(direction, self.lab.confirmatory) if seed else self.scores[0]
            replicates.append(ev.Replicate(seed, _WIDTH, "the lab's one site", score, self._effect(direction), basis))
        return ev.Invariance(replicates)
