"""What may be said of a unit. The source term enters in one place, `with_term`."""

from collections.abc import Iterable
from dataclasses import replace

from defeater.rules.gates.evidence import Attempt, Claim
from defeater.rules.verdict import Outcome, Verdict
from defeater.study.gates import Failure, Grain, Thresholds

PERMITTED, WITHHELD = "bounded mapping permitted", "mapping withheld"
_UNNAMED = "the source term."
LADDER = (
    "contexts and selection reported",
    "predicts the variable outside them",
    "separated from its nearest rivals",
    "a narrow effect under intervention",
    "the grain at which it repeats is established",
)
_NAMES = (
    "untested {grain} for {name}",
    "{grain} selected for {name}",
    "{grain} associated with {name}",
    "{grain} specific to {name}",
    "{grain} that carries {name} in one SAE",
    "{grain} that carries {name}",
)
FAILURES: dict[Failure, str] = {
    "never targeted": "the concept was never targeted",
    "method-specific": "method-specific",
    "absorbed": "absorbed",
    "lexical association": "a lexical association",
    "unresolved bundle": "an unresolved bundle",
    "non-causal readout": "a non-causal readout",
    "forced": "forced rather than carried",
    "seed-local": "a seed-local decomposition",
    "label only": "only the label repeats",
}
NO_ATTRIBUTION = "No result here shows that the model has a quality, feeling, virtue, consciousness or moral status."
NO_DISPROOF = (
    "This is no proof of absence: the construct may be poor, the SAE inadequate, the grain wrong, "
    "the feature not linear, or the thing really not there."
)


def public_name(claim: Claim, grain: Grain, rung: int) -> str:
    return _NAMES[rung].format(grain=grain, name=claim.name)


def listed(words: Iterable[object]) -> str:
    *most, last = [str(word) for word in dict.fromkeys(words)] or ["none"]
    return f"{', '.join(most)} and {last}" if most else last


def own_thresholds(thresholds: Thresholds) -> list[str]:
    """A note for the verdict, if any differs from its default."""
    defaults = dict(Thresholds())
    changed = [f"{key} {value:g} (default {defaults[key]:g})" for key, value in thresholds if value != defaults[key]]
    return [f"The study set its own thresholds: {', '.join(changed)}."] if changed else []


def permitted_sentence(claim: Claim, attempt: Attempt) -> str:
    """Only for an attempt that has passed all five gates."""
    assert attempt.discrimination and attempt.invariance
    replicates = attempt.invariance.replicates
    sites = listed(f"{replicate.model} {replicate.site}".strip() for replicate in replicates)
    seeds = listed(sorted(replicate.seed for replicate in replicates))
    rivals = listed(rival.name for rival in attempt.discrimination.rivals)
    return (
        f"On {listed(claim.tasks)}, at {sites}, in SAE seeds {seeds}, and against {rivals}, this {attempt.grain} met "
        f"a plan, fixed in advance, whose predictions were drawn from the stated account of "
        f"{_UNNAMED}"
    )


def with_term(verdict: Verdict, term: str) -> Verdict:
    """The verdict as its owner may show it: the permitted sentence, if there is one, names the term."""
    if verdict.outcome is not Outcome.PASS or verdict.details.get("exploratory"):
        return verdict
    sentence = verdict.details["sentence"]
    named = f"{sentence.removesuffix(_UNNAMED)}{term}."
    return replace(
        verdict, reason=verdict.reason.replace(sentence, named), details=verdict.details | {"sentence": named}
    )
