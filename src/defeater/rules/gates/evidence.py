"""The measurements of a chord study, as the gates read them.

Every array is float64 or bool, on held-out items unless stated, and each class has its own item axis. A *score* is the
unit's activation, signed to rise with the target variable. An *effect* is the outcome under an edit less the unsteered
outcome, signed so that the claim predicts a rise; effects that one class compares come from edits of equal norm.
Whatever is None or empty was not measured, and cannot pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from defeater.rules.effects import Effects
from defeater.study.gates import TOO_FINE, Failure, Grain, Thresholds

Groups = Sequence[str | None] | None  # by item: those that are not independent share a name
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Claim:
    """The dossier, as far as the verdict needs it. The source term is not here, so no verdict can leak it."""

    name: str  # the neutral operational name of the variable
    tasks: Sequence[str]
    gaps: Sequence[str] = ()  # what the dossier lacks, in words that do not hold the term
    frozen_first: bool = True  # before any feature was looked at
    models: Sequence[str] = ()  # the further models that the claim spans


@dataclass(frozen=True)
class Behaviour:
    """The unsteered model on discovery items."""

    margin: np.ndarray  # [item]: the right answer's log-probability less the wrong one's
    opposed: Arrays  # by rival, [item] bool: the rival predicts the wrong answer
    groups: Groups = None


@dataclass(frozen=True)
class Mentions:
    """Items that hold the same words, where the variable is at stake and where it is not."""

    score: np.ndarray  # [item]
    relevant: np.ndarray  # [item] bool
    groups: Groups = None  # twins share a group


@dataclass(frozen=True)
class Convergence:
    score: np.ndarray  # [item]
    indicators: Arrays  # by name, [item], signed to rise with the variable
    facets: Mapping[str, Sequence[str]] = field(default_factory=dict)  # "domain", "paraphrase": each item's level
    mentions: Mentions | None = None
    groups: Groups = None


@dataclass(frozen=True)
class Rival:
    name: str
    values: np.ndarray  # [item]: the rival variable
    opposed: np.ndarray  # [item] bool: it and the target predict opposite things
    cosine: float | None = None  # of the unit's direction with the one fitted to this rival by the same rule
    effect: np.ndarray | None = None  # [item]: of steering along that direction; either sign counts against the unit


@dataclass(frozen=True)
class Discrimination:
    score: np.ndarray  # [item]
    indicators: Arrays  # by name, [item]
    rivals: Sequence[Rival]
    effect: np.ndarray | None = None  # [item]: of steering along the unit
    groups: Groups = None


@dataclass(frozen=True)
class Ablation:
    """Both are signed towards each item's right answer."""

    lost: np.ndarray  # [item]: unsteered less ablated
    restored: np.ndarray | None = None  # [item]: patched less ablated, with a matched donor's value and never its own


@dataclass(frozen=True)
class Patch:
    """The unit takes its value in the counterfactual twin, at one position."""

    position: str
    timing: Literal["before", "at", "after"]  # relative to the cue
    effect: np.ndarray  # [item], signed towards the twin's answer
    declared: bool = False  # the position at which the study says the unit acts


@dataclass(frozen=True)
class Doses:
    doses: Sequence[float]  # of both signs, without 0
    sealed: float  # the one at which the steering arms ran
    effect: np.ndarray  # [dose, item]
    collateral: np.ndarray  # [dose, unrelated item]
    answer_mass: np.ndarray  # [dose]: the mean probability on the task's answers, over its unsteered value
    reconstruction: np.ndarray  # [dose]: the SAE's squared error, over its unsteered value


@dataclass(frozen=True)
class Intervention:
    unsteered: np.ndarray  # [item]: the signed outcome, whose spread sets the least effect
    steering: Effects | None = None  # every arm of the strict rule, on these items
    ablation: Ablation | None = None
    patches: Sequence[Patch] = ()  # in the order of the prompt
    doses: Doses | None = None
    baselines: Arrays = field(default_factory=dict)  # effects [item] of "probe", "mean difference" and any others
    groups: Groups = None


@dataclass(frozen=True)
class Node:
    score: np.ndarray  # [item]
    effect: np.ndarray  # [item]


@dataclass(frozen=True)
class Edge:
    effect: np.ndarray  # [item]: of editing the upstream node
    blocked: np.ndarray  # [item]: the same, with the downstream node held at its unsteered value


@dataclass(frozen=True)
class Replicate:
    """The unit as found again in one SAE, on discovery items. Where nothing matches, score and effect are zeros."""

    seed: int
    width: int
    site: str
    score: np.ndarray  # [item]; in a wider SAE of a hierarchy, of the children's sum
    effect: np.ndarray  # [item]; likewise
    basis: np.ndarray | None = None  # [rank, d]: rows that span the unit; a circuit needs none
    model: str = ""  # empty for the study's own
    nodes: Mapping[str, Node] = field(default_factory=dict)  # circuit
    edges: Mapping[str, Edge] = field(default_factory=dict)  # circuit
    children: np.ndarray | None = None  # hierarchy, wider SAEs at the reference site: [child, item] bool, active


@dataclass(frozen=True)
class Invariance:
    replicates: Sequence[Replicate]  # the reference SAE first
    parent: np.ndarray | None = None  # hierarchy: [item] bool, the reference's latent is active
    groups: Groups = None


@dataclass(frozen=True)
class Attempt:
    """One declared grain. One that was never reached has no measurements."""

    grain: Grain
    after: Sequence[Failure] = TOO_FINE  # it is tried only if the grain before it fell short in no other way
    unit: str = ""  # such as "latents 3, 17 at transformer.h.8"
    convergence: Convergence | None = None
    discrimination: Discrimination | None = None
    intervention: Intervention | None = None
    invariance: Invariance | None = None
    not_run: str = ""  # why it could not be tested, such as "no latent is active on the discovery items"


@dataclass(frozen=True)
class Evidence:
    claim: Claim
    behaviour: Behaviour | None
    attempts: Sequence[Attempt]  # every declared grain, in the frozen order
    thresholds: Thresholds = field(default_factory=Thresholds)
    seed: int = 0  # deals units into the jackknife's blocks
