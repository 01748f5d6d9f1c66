"""The verdict of a chord study: the behaviour check, then each grain in its frozen order."""

from collections.abc import Collection
from typing import Any

from defeater.rules.gates import wording
from defeater.rules.gates.behaviour import accuracy
from defeater.rules.gates.checks import Check, Gate
from defeater.rules.gates.evidence import Attempt, Evidence
from defeater.rules.gates.trial import Trial, is_measured, non_finite, try_grain
from defeater.rules.verdict import Finding, Outcome, Result, Verdict

VERSION = 1
_DECIDING_FIRST = (Outcome.INVALID, Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL, Outcome.NOT_RUN)
_SOUND = (Result.MET, Result.NOT_APPLICABLE)


def next_grain(evidence: Evidence) -> int | None:
    """The attempt to measure next, or None if the study is over."""
    if non_finite(evidence.behaviour, "") or accuracy(evidence.behaviour, evidence.thresholds).result is not Result.MET:
        return None
    trials = _climb(evidence, ())
    last = trials[-1].attempt
    return None if is_measured(last) or last.not_run else len(trials) - 1


def judge(evidence: Evidence, inapplicable: Collection[str] = ()) -> Verdict:
    """`inapplicable` lists the checks that a synthetic world has nothing for. A real model has something for all."""
    behaviour = accuracy(evidence.behaviour, evidence.thresholds)
    behaviour = behaviour.waived() if behaviour.id in inapplicable else behaviour
    fault = non_finite(evidence.behaviour, "the model's behaviour")
    if fault or behaviour.result not in _SOUND:
        trials = []
        trial = Trial(Attempt(evidence.attempts[0].grain, not_run=_cannot_do(behaviour)), [], fault)
    else:
        trials = _climb(evidence, inapplicable)
        trial = min(reversed(trials), key=lambda trial: (_DECIDING_FIRST.index(trial.outcome), -trial.rung))

    outcome, name = trial.outcome, wording.public_name(evidence.claim, trial.attempt.grain, trial.rung)
    gates = trial.gates if outcome is not Outcome.NOT_RUN else []
    passed = outcome is Outcome.PASS
    sentence = wording.permitted_sentence(evidence.claim, trial.attempt) if passed else None
    details = {
        "rule": "gates",
        "rule_version": VERSION,
        "decision": wording.PERMITTED if passed else wording.WITHHELD,
        "name": name,
        "grain": trial.attempt.grain,
        "unit": trial.attempt.unit,
        "rung": trial.rung,
        "ladder": [{"rung": n, "name": rung, "reached": n <= trial.rung} for n, rung in enumerate(wording.LADDER, 1)],
        "failures": trial.failures(),
        "sentence": sentence,
        "behaviour": behaviour.as_json(),
        "grains": _grains(evidence, trials),
        "gates": [_gate_json(gate) for gate in gates],
        **{key: value for gate in gates for key, value in gate.details.items()},
    }
    criteria = [behaviour.finding(), *(f for g in gates for f in (_gate_finding(g), *(c.finding() for c in g.checks)))]
    failed = [f.id for f in criteria if f.result is Result.REFUTED and "." not in f.id]
    reason = f"Bounded mapping permitted. {sentence}" if passed else _withheld(trial, name)
    return Verdict(outcome, reason, failed, criteria, _notes(evidence, trial, len(trials)), details)


def _climb(evidence: Evidence, inapplicable: Collection[str]) -> list[Trial]:
    """The grains that the frozen conditions allow. Whatever was measured beyond them is exploratory."""
    trials: list[Trial] = []
    for attempt in evidence.attempts:
        if trials and not trials[-1].allows(attempt):
            break
        trials.append(try_grain(evidence, attempt, inapplicable))
    return trials


def _cannot_do(behaviour: Check) -> str:
    finding = behaviour.finding()
    if finding.result is Result.NOT_MEASURED:
        return "The behaviour check was not measured"
    does = "does not do" if finding.result is Result.REFUTED else "was not shown to do"
    return f"The model {does} this task, so no SAE was opened. {finding.note} It needs: {finding.needs}"


def _withheld(trial: Trial, name: str) -> str:
    if trial.fault:
        return f"Mapping withheld. {trial.fault}"
    if cause := trial.attempt.not_run:
        return f"Mapping withheld. {cause[0].upper()}{cause[1:].rstrip('.')}."
    standing = f"It stands at rung {trial.rung} of {len(wording.LADDER)}: {name}."
    if failures := trial.failures():
        return f"Mapping withheld: {'; '.join(wording.FAILURES[failure] for failure in failures)}. {standing}"
    unsettled = [check.id for gate in trial.gates for check in gate.checks if check.result not in _SOUND]
    return f"Mapping withheld: nothing is refuted, but the data do not settle {wording.listed(unsettled)}. {standing}"


def _notes(evidence: Evidence, trial: Trial, tried: int) -> list[str]:
    notes = [] if trial.fault else [note for gate in trial.gates for note in gate.notes]
    notes += wording.own_thresholds(evidence.thresholds)
    if tried > 1:
        notes.append(f"{tried} grains were tried on the same held-out items, each with its own chance of a false pass.")
    return [*notes, wording.NO_ATTRIBUTION if trial.outcome is Outcome.PASS else wording.NO_DISPROOF]


def _grains(evidence: Evidence, trials: list[Trial]) -> list[dict[str, Any]]:
    tried = [
        {
            "grain": trial.attempt.grain,
            "unit": trial.attempt.unit,
            "tried": True,
            "outcome": trial.outcome,
            "rung": trial.rung,
            "failures": trial.failures(),
            "note": trial.fault or trial.attempt.not_run or _shortfalls(trial),
        }
        for trial in trials
    ]
    note = "Not tried: the condition for stepping up to it did not hold." if trials else "Not tried."
    rest = evidence.attempts[len(trials) :]
    return tried + [{"grain": a.grain, "unit": "", "tried": False, "failures": [], "note": note} for a in rest]


def _shortfalls(trial: Trial) -> str:
    checks = [check for gate in trial.gates for check in gate.checks if check.result not in _SOUND]
    return "; ".join(f"{check.id} {check.result}" for check in checks)


def _gate_finding(gate: Gate) -> Finding:
    results = [check.result for check in gate.checks if check.result is not Result.NOT_APPLICABLE]
    note = "; ".join(wording.FAILURES[failure] for failure in gate.failures())
    met = results.count(Result.MET)
    return Finding(gate.id, gate.id, gate.result, met, len(results), needs="every check is met", note=note)


def _gate_json(gate: Gate) -> dict[str, Any]:
    checks = [check.as_json() for check in gate.checks]
    return {"id": gate.id, "name": gate.id, "result": gate.result, "failures": gate.failures(), "checks": checks}
