"""From a chord study's record to its verdict."""

from dataclasses import replace

from defeater.protocols.chord.evidence import climb, evidence
from defeater.protocols.chord.stored import Stored
from defeater.record.measurement import weakest_proof
from defeater.record.record import Record
from defeater.rules.gates import judge as gates
from defeater.rules.gates.wording import WITHHELD, with_term
from defeater.rules.verdict import Halt, Outcome, Verdict


def judge(record: Record) -> Verdict:
    stored = Stored(record)
    if not stored.does_task():
        return gates.judge(evidence(stored))
    try:
        stored.check_load()
        chosen = stored.choices()
    except Halt as halt:
        withheld = gates.judge(evidence(stored, not_run=halt.verdict.reason))
        criteria = withheld.criteria + halt.verdict.criteria
        return replace(withheld, outcome=halt.verdict.outcome, failed=halt.verdict.failed, criteria=criteria)
    if record.has("seal"):
        record.refuse_other_seal(chosen)

    found, _ = climb(stored)
    verdict = gates.judge(found)
    if record.has("term"):
        verdict = with_term(verdict, record.read("term")["term"])
    if record.lock.exploratory and verdict.outcome is Outcome.PASS:
        reason = "Mapping withheld: every gate is met, but not by a plan that was fixed in advance."
        verdict = replace(verdict, reason=reason, details=verdict.details | {"decision": WITHHELD, "sentence": None})
    searches = [
        {"grain": grain.kind, **candidate.selected.model_dump(mode="json")}
        for grain, candidate in zip(stored.study.grains, stored.discovery.candidates, strict=True)
        if candidate
    ]
    details = {
        "unexplained": record.read("load")["unexplained"],
        "searches": searches,
        "engine": weakest_proof(record),
    }
    return replace(verdict, details=verdict.details | details)
