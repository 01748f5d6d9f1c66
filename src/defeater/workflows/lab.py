"""The synthetic lab, which shows what the gates do with no model."""

from typing import Any

import numpy as np

from defeater.errors import InputError, nearest
from defeater.rules.gates import classic
from defeater.rules.gates.wording import PERMITTED, WITHHELD
from defeater.rules.worlds.lab import CANDIDATES, Examination, Lab
from defeater.study.gates import Thresholds

_RULES = ("strict", "classic")
_LEAST, _MOST = 200, 100_000
_INTERPRETATION = (
    "The data are synthetic, so these results show how the gates reason and say nothing about any model. "
    "A permitted mapping is bounded by the tasks, layers and seeds tested, and attributes no quality."
)


def lab(rule: str = "strict", seed: int = 168, n: int = 900) -> dict[str, Any]:
    """Judge four candidates in one draw of the lab, with `n` samples in each regime."""
    if rule not in _RULES:
        raise InputError(f"there is no rule {rule!r}", f"{nearest(rule, _RULES)}Use strict or classic.", field="--rule")
    if not _LEAST <= n <= _MOST:
        raise InputError(f"{n} samples is out of range", f"Give from {_LEAST} to {_MOST:,}.", field="--n")
    if seed < 0:
        raise InputError(f"{seed} is negative", "Give a whole number from 0 up.", field="--seed")
    world = Lab(np.random.default_rng(seed), n)
    return {
        "rule": rule,
        "seed": seed,
        "samples_per_regime": n,
        "thresholds": classic.THRESHOLDS if rule == "classic" else Thresholds().model_dump(),
        "interpretation": _INTERPRETATION,
        "results": [_result(Examination(world, candidate), rule) for candidate in CANDIDATES],
    }


def _result(examination: Examination, rule: str) -> dict[str, Any]:
    candidate = examination.candidate
    result = {
        "candidate": candidate.name,
        "target": candidate.target,
        "kind": candidate.kind,
        "translation_ok": candidate.translated,
        **examination.classic_measures,
    }
    if rule == "classic":
        failed = examination.classic()
        return result | {"decision": WITHHELD if failed else PERMITTED, "failed_gates": failed}
    verdict = examination.strict()
    result |= {key: verdict.details[key] for key in ("decision", "rung", "failures")}
    result |= {"failed_gates": verdict.failed, "outcome": verdict.outcome, "reason": verdict.reason}
    return result | {"criteria": [vars(finding) for finding in verdict.criteria]}
