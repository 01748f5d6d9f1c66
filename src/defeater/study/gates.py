"""What a chord study declares about its judging: the thresholds, and the words for grains and failures."""

from typing import Annotated, Literal

from pydantic import Field

from defeater.study.section import Positive, Section

Grain = Literal["latent", "subspace", "circuit", "hierarchy"]
Failure = Literal[
    "never targeted",
    "method-specific",
    "absorbed",
    "lexical association",
    "unresolved bundle",
    "non-causal readout",
    "forced",
    "seed-local",
    "label only",
]
# What too fine a grain explains. A unit that follows a rival is the wrong unit, and more of it would not help.
TOO_FINE: tuple[Failure, ...] = ("method-specific", "absorbed", "seed-local", "label only")

Fraction = Annotated[float, Field(gt=0, lt=1, strict=True)]


class Thresholds(Section):
    """Each is compared with the unfavourable confidence bound, where the statistic has one."""

    accuracy: Annotated[Fraction, Field(ge=0.5)] = 0.6  # of the model, where target and rival agree and conflict
    convergence: Fraction = 0.55  # correlation with each indicator
    within: Fraction = 0.40  # the same inside each domain and paraphrase
    absorption: Fraction = 0.10  # the most clear cases on which the unit may be silent
    opposed: Fraction = 0.40  # correlation with each indicator where target and rival conflict
    margin: Fraction = 0.15  # correlation with the target, less that with a rival
    collinear: Fraction = 0.8  # the largest cosine with a rival's direction
    effect: Positive = 0.10  # the least effect, in standard deviations of what it acts on
    max_collateral: Annotated[float, Field(ge=0, strict=True)] = 0.1  # on unrelated items
    answer_mass: Fraction = 0.5  # the share of its probability that an undamaged dose leaves on the task's answers
    reconstruction: Annotated[float, Field(ge=1, strict=True)] = 2.0  # the factor by which it may raise the SAE's error
    ordering: Fraction = 0.70  # rank correlation of a replicate's score with the reference's
    geometry: Fraction = 0.70  # cosine of two latents, or overlap of two subspaces
    nesting: Fraction = 0.8  # the shares that tie children to their parent
