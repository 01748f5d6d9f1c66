"""A planted chord study with everything that the lab lacks: words, domains, positions, doses, widths and layers."""

from dataclasses import dataclass

import numpy as np

from defeater.rules.effects import Cells, Effects, MeasuredArm, Role
from defeater.rules.gates import evidence as ev
from defeater.rules.strict import MIN_CONTROLS
from defeater.study.gates import Grain

_WIDTH = 16
_DOSES = (-0.2, -0.1, 0.1, 0.2, 0.4)
# (seed, width, site): five seeds, a second width and the next layer.
_FAMILY = (*((seed, 512, "layer 8") for seed in range(5)), (0, 1024, "layer 8"), (0, 512, "layer 9"))


@dataclass(frozen=True)
class Planted:
    """The defaults describe a unit that deserves its name. Effects are N(1, 0.5) by item, and each arm adds noise."""

    grain: Grain = "latent"
    items: int = 400
    accuracy_opposed: float = 0.95
    second_domain: float = 1.0  # the variable's weight in the score there
    irrelevant_score: float = 0.0  # where the words are there but do not matter; where they do, it is 1
    lost: float = 1.0
    restored: float = 1.0
    before_cue: float = 0.0  # the effect of a patch
    from_cue: float = 1.0
    dose_curve: tuple[float, ...] = (-2.0, -1.0, 1.0, 2.0, -1.0)  # the last dose does damage, so it is not judged
    answer_mass: float = 0.9  # at the sealed dose
    reconstruction: float = 1.2
    collateral: float = 0.02
    zero_dose: float = 0.0
    other_ordering: float = 1.0  # the variable's weight in the score at the other layer
    other_effect: float = 1.0
    drift: float = 0.03  # of each basis, by coordinate
    spare_rank: int = 0  # further directions in the span of the last seed
    through_node: float = 0.9  # circuit: the share of the effect that passes along the edge
    node_repeats: float = 1.0
    parent_given_child: float = 0.95
    child_given_parent: float = 0.95
    first_child: float = 0.5  # its share of the items on which a child is active
    children_effect: float = 1.0

    def draw(self, rng: np.random.Generator) -> ev.Evidence:
        return _Draw(self, rng).evidence()


class _Draw:
    def __init__(self, world: Planted, rng: np.random.Generator) -> None:
        self.world, self.rng, self.n = world, rng, world.items
        self.variable = rng.standard_normal(self.n)
        self.response = rng.normal(1.0, 0.5, self.n)
        self.opposed = np.arange(self.n) % 2 == 1

    def noise(self, sd: float = 0.3) -> np.ndarray:
        return self.rng.normal(0.0, sd, self.n)

    def effect(self, size: float = 1.0) -> np.ndarray:
        return size * self.response + self.noise()

    def score(self, weight: float | np.ndarray = 1.0) -> np.ndarray:
        """What the variable does not fill, something unrelated does."""
        return weight * self.variable + np.sqrt(1 - np.square(weight)) * self.noise(1.0) + self.noise()

    def evidence(self) -> ev.Evidence:
        world, index = self.world, np.arange(self.n)
        second = index % 5 == 0
        score = self.score(np.where(second, world.second_domain, 1.0))
        indicators = {name: self.variable + self.noise() for name in ("label", "behaviour", "probe")}
        facets = {"domain": np.where(second, "second", "first").tolist(), "paraphrase": [str(i % 3) for i in index]}
        mentions = ev.Mentions(np.where(self.opposed, 1.0, world.irrelevant_score) + self.noise(), self.opposed)
        words = ev.Rival("wording", np.where(self.opposed, -1, 1) * self.variable, self.opposed, 0.1, self.effect(0.1))
        attempt = ev.Attempt(
            world.grain,
            convergence=ev.Convergence(score, indicators, facets, mentions),
            discrimination=ev.Discrimination(score, indicators, [words], self.effect()),
            intervention=self.intervention(),
            invariance=self.invariance(),
        )
        right = self.rng.random(self.n) < np.where(self.opposed, world.accuracy_opposed, 0.95)
        behaviour = ev.Behaviour(np.where(right, 1.0, -1.0), {"wording": self.opposed})
        return ev.Evidence(ev.Claim("the planted variable", ["the planted task"]), behaviour, [attempt])

    def intervention(self) -> ev.Intervention:
        world, names = self.world, [str(item) for item in range(self.n)]
        harm = np.array([self.rng.exponential(mean, self.n) for mean in (0.05, 0.02, world.collateral, 0.05, 0.5)])

        def arm(role: Role, effect: np.ndarray) -> MeasuredArm:
            return MeasuredArm(role, role, Cells(effect[:, None], names, (0,)), Cells(harm[2, :, None], names, (0,)))

        sizes: dict[Role, float] = {"feature": 1.0, "reverse": -1.0, "planted": self.rng.normal(0, 0.1), "positive": 2}
        arms = [arm(role, self.effect(size)) for role, size in sizes.items()]
        arms.append(arm("zero", np.full(self.n, world.zero_dose)))
        steering = Effects(arms, control_means=self.rng.normal(0, 0.2, MIN_CONTROLS))
        patches = [
            ev.Patch("before the cue", "before", self.effect(world.before_cue)),
            ev.Patch("the cue", "at", self.effect(0.3)),
            ev.Patch("the last token", "after", self.effect(world.from_cue), declared=True),
        ]
        curve = np.array([self.effect(size) for size in world.dose_curve])
        mass = np.array([0.8, 0.9, world.answer_mass, 0.8, 0.3])
        doses = ev.Doses(_DOSES, 0.1, curve, harm, mass, np.array([1.5, 1.2, world.reconstruction, 1.5, 3.0]))
        ablation = ev.Ablation(self.effect(world.lost), self.effect(world.restored))
        baselines = {"probe": self.effect(0.5), "mean difference": self.effect(0.5)}
        return ev.Intervention(3 * self.variable, steering, ablation, patches, doses, baselines)

    def invariance(self) -> ev.Invariance:
        world = self.world
        span = np.eye(_WIDTH)[: 2 if world.grain == "subspace" else 1]
        parent = self.rng.random(self.n) < 0.3
        replicates = []
        for seed, width, site in _FAMILY:
            basis = self.rng.standard_normal((len(span), len(span))) @ (
                span + self.rng.normal(0, world.drift, span.shape)
            )
            if seed == 4:
                basis = np.vstack([basis, self.rng.standard_normal((world.spare_rank, _WIDTH))])
            weight, size = (world.other_ordering, world.other_effect) if site != "layer 8" else (1.0, 1.0)
            children = self.children(parent) if world.grain == "hierarchy" and width > 512 else None
            size = size if children is None else world.children_effect
            nodes, edges = self.circuit(seed) if world.grain == "circuit" else ({}, {})
            score, effect = self.score(weight), self.effect(size)
            replicates.append(ev.Replicate(seed, width, site, score, effect, basis, "", nodes, edges, children))
        return ev.Invariance(replicates, parent)

    def circuit(self, seed: int) -> tuple[dict[str, ev.Node], dict[str, ev.Edge]]:
        weights = {"u": 1.0, "v": self.world.node_repeats if seed == 4 else 1.0}
        nodes = {name: ev.Node(self.score(weight), self.effect()) for name, weight in weights.items()}
        return nodes, {"u to v": ev.Edge(self.effect(), self.effect(1 - self.world.through_node))}

    def children(self, parent: np.ndarray) -> np.ndarray:
        world = self.world
        stray = 0.3 * world.child_given_parent * (1 / world.parent_given_child - 1) / 0.7
        active = self.rng.random(self.n) < np.where(parent, world.child_given_parent, stray)
        first = self.rng.random(self.n) < world.first_child
        return np.array([active & first, active & ~first])
