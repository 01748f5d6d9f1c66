"""From an audit's record to a verdict on each label."""

from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Any

from defeater.protocols.audit.bank import Walk, recorded
from defeater.protocols.audit.stored import Claim, Stored
from defeater.record.record import Record
from defeater.rules import audit, steering
from defeater.rules.effects import Effects
from defeater.rules.verdict import Finding, Outcome, Result, Verdict

_RESULTS = {Outcome.PASS: Result.MET, Outcome.FAIL: Result.REFUTED, Outcome.NOT_RUN: Result.NOT_MEASURED}
_UNTESTED = Verdict(Outcome.NOT_RUN, "Too few other latents fire on the reference items to give it controls.")


def judge(record: Record) -> Verdict:
    stored = Stored(record)
    if halted := stored.halted():
        return halted
    study, chosen = stored.study, record.sealed().choices

    walk = Walk(stored, record.held_out(record.sealed()))
    walk.finish(partial(recorded, record))
    total, rate, controls = len(stored.claims), study.rule.false_discovery_rate, study.controls.count or 0
    verdicts, level = audit.judge([tally.effects for tally in walk.tallies], study.rule, total, rate)
    judged = {tally.claim.id: (verdict, tally.effects) for tally, verdict in zip(walk.tallies, verdicts, strict=True)}
    rows = [_row(claim, *judged.get(claim.id, (_UNTESTED, None))) for claim in stored.claims]
    if study.labels.suggest:
        rows = [
            row | {"top_tokens": found["top"]} for row, found in zip(rows, record.read("labels")["labels"], strict=True)
        ]

    counts = Counter(row["outcome"] for row in rows)
    reach = audit.fewest_in_reach(total, controls, rate)
    notes = next((list(verdict.notes) for verdict in verdicts if verdict.outcome is Outcome.PASS), [])
    if reach > 1:
        notes.append(f"With {controls} controls a label, labels pass only if at least {reach} of the {total} do.")
    details = steering.identify(study.rule) | {
        "site": chosen["site"],
        "dose": chosen["dose"],
        "false_discovery_rate": rate,
        "level": level,
        "controls": controls,
        "bank": walk.measured,
        "fewest_in_reach": reach,
        "counts": {outcome.value: counts[outcome] for outcome in Outcome},
        "labels": rows,
    }
    rest = ", ".join(f"{counts[o]} {o}" for o in Outcome if counts[o] and o is not Outcome.PASS) or "none"
    reason = (
        f"{counts[Outcome.PASS]} of {total} labels survive at a false-discovery rate of {rate:.3g}. Others: {rest}."
    )
    failed = [row["id"] for row in rows if row["outcome"] is Outcome.FAIL]
    criteria = [_finding(row, study.rule.min_effect) for row in rows]
    return Verdict(audit.overall(list(counts)), reason, failed, criteria, notes, details)


def _row(claim: Claim, verdict: Verdict, effects: Effects | None) -> dict[str, Any]:
    found = {finding.id: asdict(finding) for finding in verdict.criteria}
    effect, metric = found.get("S1", {}), claim.metric.model_dump()
    return {
        "id": claim.id,
        "latent": claim.label.latent,
        "label": claim.label.label,
        "target": list(metric.get("target") or [metric["label"]]),
        "top_tokens": [],
        "outcome": verdict.outcome,
        "reason": verdict.reason,
        "failed": verdict.failed,
        "effect": effect.get("value"),
        "lower": effect.get("lower"),
        "upper": effect.get("upper"),
        "collateral": found.get("S4", {}).get("value"),
        "rivals": verdict.details.get("rivals"),
        "controls": len(effects.control_means) if effects else 0,
        "criteria": list(found.values()),
    }


def _finding(row: dict[str, Any], minimum: float) -> Finding:
    result = _RESULTS.get(row["outcome"], Result.OPEN)
    figures = row["effect"], minimum, row["lower"], row["upper"]
    return Finding(row["id"], row["label"], result, *figures, needs="the strict rule", note=row["reason"])
