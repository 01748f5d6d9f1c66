"""The planted worlds of the five gates, the grains and the structure test."""

from dataclasses import replace
from functools import partial

import numpy as np

from defeater.rules import structure
from defeater.rules.gates.judge import judge
from defeater.rules.verdict import Outcome
from defeater.rules.worlds.chord import Planted
from defeater.rules.worlds.lab import CANDIDATES, Candidate, Examination, Lab, Variant
from defeater.rules.worlds.structure import Pair
from defeater.rules.worlds.world import Truth, World

_ORIENTING, _UNSTABLE, _CARE, _MORAL_WORD = CANDIDATES
_LAB = Variant()

LAB: list[tuple[str, Truth, str, Candidate, Variant]] = [
    ("care plane", "true", "the plane that holds care", _CARE, _LAB),
    ("stable care latent", "true", "its main direction", replace(_CARE, shape="main direction"), _LAB),
    ("orienting plane", "true", "a weaker cause of the output", _ORIENTING, _LAB),
    ("unstable orienting latent", "null", "another angle in that plane in each SAE seed", _UNSTABLE, _LAB),
    ("moral-word latent", "null", "the lexicon, with a sound dossier", replace(_MORAL_WORD, translated=True), _LAB),
    ("evaluation plane", "null", "the output ignores it", replace(_CARE, target="evaluation"), _LAB),
    ("wrong sign", "null", "care lowers the output", _CARE, Variant(care_weight=-0.52)),
    ("bundle by direction", "null", "a rival lies at cosine 0.95", _CARE, Variant(lexicon_cosine=0.95)),
    ("bundle by effect", "null", "the lexicon moves the output as much", _CARE, Variant(lexicon_weight=0.52)),
    ("weak indicator", "null", "the third gains N(0, 0.6)", _CARE, Variant(third_indicator_noise=0.6)),
    ("absorbed", "null", "the score is 0 on 12% of items", _CARE, Variant(absorbed=0.12)),
    ("lost reading", "fault", "one indicator value is NaN", _CARE, Variant(lost_reading=True)),
]

_HIERARCHY = Planted("hierarchy", items=900)
CHECKS: list[tuple[str, Truth, str, Planted]] = [
    ("sound latent", "true", "every check holds", Planted()),
    ("task not done", "null", "the model is at chance where the rival is opposed", Planted(accuracy_opposed=0.5)),
    ("one domain only", "null", "correlation 0.35 in a fifth of the items", Planted(second_domain=0.38)),
    ("mere mention", "null", "as high where the words are irrelevant", Planted(irrelevant_score=1.0)),
    ("redundant", "null", "ablation loses nothing", Planted(lost=0.0)),
    ("not restored", "null", "a matched patch restores 49%", Planted(restored=0.49)),
    ("acts before the cue", "null", "by just over half the least effect", Planted(before_cue=0.17)),
    ("wrong position", "null", "no effect at the declared one", Planted(from_cue=0.0)),
    ("dose reverses", "null", "a larger dose does less", Planted(dose_curve=(-2.0, -1.0, 1.0, 0.8, -1.0))),
    ("answers lost", "null", "the dose leaves 40% of their probability", Planted(answer_mass=0.4)),
    ("off the dictionary", "null", "the dose triples the SAE's error", Planted(reconstruction=3.0)),
    ("costly dose", "null", "collateral 0.105, against 0.1", Planted(collateral=0.105)),
    (
        "label repeats, ordering does not",
        "null",
        "rank correlation 0.67 at the next layer",
        Planted(other_ordering=0.75),
    ),
    ("label repeats, effect does not", "null", "49% of it at the next layer", Planted(other_effect=0.49)),
    ("leaking edit", "fault", "a zero dose moves the outcome", Planted(zero_dose=0.1)),
]

GRAINS: list[tuple[str, Truth, str, Planted]] = [
    ("drifting latent", "null", "cosine 0.6 between seeds", Planted(drift=0.2)),
    ("rotating subspace", "true", "one plane, in another basis in each SAE", Planted("subspace")),
    ("drifting subspace", "null", "the same ordering from another plane", Planted("subspace", drift=0.2)),
    ("padded subspace", "null", "one seed's span holds the plane and two more", Planted("subspace", spare_rank=2)),
    ("circuit", "true", "90% of the effect passes through the second node", Planted("circuit")),
    ("half a circuit", "null", "50% does", Planted("circuit", through_node=0.5)),
    ("bypassed circuit", "null", "none does", Planted("circuit", through_node=0.0)),
    ("seed-local node", "null", "one seed's second node is unrelated", Planted("circuit", node_repeats=0.0)),
    ("hierarchy", "true", "two even children, and both shares 0.95", _HIERARCHY),
    ("children miss the parent", "null", "they cover 0.75 of it", replace(_HIERARCHY, child_given_parent=0.75)),
    ("children stray", "null", "0.75 of each is inside it", replace(_HIERARCHY, parent_given_child=0.75)),
    ("no split", "null", "one child takes 95%", replace(_HIERARCHY, first_child=0.95)),
    ("idle children", "null", "their sum has 49% of the effect", replace(_HIERARCHY, children_effect=0.49)),
]

_HIDDEN = Pair(follow="the nuisance", nuisance_declared=False)
STRUCTURE: list[tuple[str, Truth, str, Pair]] = [
    ("independent profiles", "null", "nothing in common", Pair(follow="nothing")),
    ("shared label", "null", "both follow one task label", Pair()),
    ("shared interaction", "null", "both follow the product of two", Pair(follow="two labels")),
    ("declared nuisance", "null", "both follow it", Pair(follow="the nuisance")),
    ("undeclared nuisance", "null", "the same, and the study does not know of it", _HIDDEN),
    (
        "undeclared nuisance, faint link",
        "null",
        "a link of 0.2 gives a fifth of what is seen",
        replace(_HIDDEN, link=0.2),
    ),
    ("opposite relation", "null", "exclusion, declared as co-occurrence", Pair(-0.8)),
    ("one profile twice", "null", "linked, at cosine 0.9", Pair(0.8, cosine=0.9)),
    ("persistence", "null", "B follows only its previous state", Pair(0.0, "the nuisance", transition=True)),
    ("co-occurrence", "true", "a link of 0.8", Pair(0.8)),
    ("co-occurrence, 300 items", "true", "the same", Pair(0.8, items=300)),
    ("weak co-occurrence", "true", "a link of 0.5", Pair(0.5)),
    ("exclusion", "true", "a link of -0.8", Pair(-0.8, sign=-1)),
    ("transition", "true", "a link of 0.8", Pair(0.8, "the nuisance", transition=True)),
]


def _in_the_lab(candidate: Candidate, variant: Variant, rng: np.random.Generator) -> dict[str, Outcome]:
    examination = Examination(Lab(rng, 900, variant), candidate)
    return {"strict": examination.strict().outcome, "classic": Outcome.FAIL if examination.classic() else Outcome.PASS}


def _chord(world: Planted, rng: np.random.Generator) -> dict[str, Outcome]:
    return {"strict": judge(world.draw(rng)).outcome}


def _structure(world: Pair, rng: np.random.Generator) -> dict[str, Outcome]:
    return {"strict": structure.judge(world.draw(rng)).outcome}


WORLDS = [
    *(World(name, "gates", truth, about, partial(_in_the_lab, unit, lab), 80) for name, truth, about, unit, lab in LAB),
    *(World(name, "gates", truth, about, partial(_chord, world), 80) for name, truth, about, world in CHECKS),
    *(World(name, "grains", truth, about, partial(_chord, world), 80) for name, truth, about, world in GRAINS),
    *(World(name, "structure", truth, about, partial(_structure, pair), 200) for name, truth, about, pair in STRUCTURE),
]
