"""One grain through the five gates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, is_dataclass, replace
from itertools import takewhile

import numpy as np

from defeater.rules.effects import Effects
from defeater.rules.gates.checks import Gate, worst
from defeater.rules.gates.convergence import convergence
from defeater.rules.gates.discrimination import discrimination
from defeater.rules.gates.evidence import Attempt, Evidence
from defeater.rules.gates.intervention import intervention
from defeater.rules.gates.invariance import invariance
from defeater.rules.gates.translation import translation
from defeater.rules.verdict import Outcome, Result
from defeater.study.gates import Failure


def is_measured(attempt: Attempt) -> bool:
    return any((attempt.convergence, attempt.discrimination, attempt.intervention, attempt.invariance))


@dataclass(frozen=True)
class Trial:
    attempt: Attempt
    gates: list[Gate]
    fault: str  # why the measurements cannot be trusted

    @property
    def outcome(self) -> Outcome:
        if self.fault:
            return Outcome.INVALID
        if self.attempt.not_run:
            return Outcome.NOT_RUN
        result = worst(gate.result for gate in self.gates)
        return {Result.MET: Outcome.PASS, Result.REFUTED: Outcome.FAIL}.get(result, Outcome.INCONCLUSIVE)

    @property
    def rung(self) -> int:
        """Selection alone is rung 1, and each later gate adds one if all before it are met."""
        if self.fault or not is_measured(self.attempt):
            return 0
        return max(1, len(list(takewhile(lambda gate: gate.result is Result.MET, self.gates))))

    def failures(self, result: Result = Result.REFUTED) -> list[Failure]:
        if self.fault:
            return []
        found = dict.fromkeys(failure for gate in self.gates for failure in gate.failures(result))
        # A unit that tracks the words fails much else for that reason, so that failure leads.
        return sorted(found, key=lambda failure: failure not in ("never targeted", "lexical association"))

    def allows(self, following: Attempt) -> bool:
        """Whether the frozen condition for stepping up holds. Open checks count only if none is refuted."""
        if self.outcome in (Outcome.PASS, Outcome.INVALID):
            return False
        shortfalls = self.failures() or self.failures(Result.OPEN)
        return self.outcome is Outcome.NOT_RUN or (bool(shortfalls) and set(shortfalls) <= set(following.after))


def try_grain(evidence: Evidence, attempt: Attempt, inapplicable: Collection[str] = ()) -> Trial:
    fault = non_finite(attempt, f"the {attempt.grain}")
    read = Attempt(attempt.grain) if fault else attempt
    thresholds, seed = evidence.thresholds, evidence.seed
    gates = [
        translation(evidence.claim),
        convergence(read.convergence, thresholds, seed),
        discrimination(read.discrimination, thresholds, seed),
        intervention(read.intervention, thresholds),
        invariance(read.invariance, read.grain, evidence.claim.models, thresholds, seed),
    ]
    gates = [replace(g, checks=[c.waived() if c.id in inapplicable else c for c in g.checks]) for g in gates]
    return Trial(attempt, gates, fault or "".join(gate.fault for gate in gates))


def non_finite(measured: object, name: str) -> str:
    """A sentence that names the first NaN or infinity, or nothing."""
    if (path := _path_to_non_finite(measured)) is None:
        return ""
    return f"A measurement of {name} is not a number ({path.strip()}), and can be neither averaged nor dropped."


def _path_to_non_finite(value: object) -> str | None:
    if isinstance(value, np.ndarray | float | np.floating):
        return None if np.isfinite(value).all() else ""
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif is_dataclass(value) and not isinstance(value, Effects):  # the steering rule looks at its own arms
        parts = list(vars(value).items())
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], str | None):
        parts = list(enumerate(value))
    else:
        return None
    return next((f"{key} {path}" for key, part in parts if (path := _path_to_non_finite(part)) is not None), None)
