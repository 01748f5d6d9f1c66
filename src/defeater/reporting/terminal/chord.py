"""The body of a chord verdict in the terminal."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich.text import Text

from defeater.reporting.terminal.parts import criteria_table, facts_table, say
from defeater.reporting.text import literal, number
from defeater.rules.verdict import Result, Verdict


def show(verdict: Verdict) -> None:
    details = verdict.details
    gates = {gate["id"]: place for place, gate in enumerate(details["gates"], 1)}
    rows = [
        replace(finding, id=f"gate {gates[finding.id]}", value=None, needs="")
        if finding.id in gates
        else replace(finding, id="", name=f"  {finding.name}" if "." in finding.id else finding.name)
        for finding in verdict.criteria
    ]
    say(criteria_table(rows), "")

    # One line a gate: its later checks mostly fall with its first, and the report has them all.
    firsts: dict[str, Text] = {}
    for check in verdict.criteria:
        gate, dot, _ = check.id.partition(".")
        if dot and check.result is not Result.MET and check.note:
            firsts.setdefault(gate, Text.assemble((f"{check.id}: ", "bold"), literal(check.note)))
    if firsts:
        say(*firsts.values(), "")

    say(facts_table(_facts(details)), "")


def _facts(details: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def means(rows: list[dict[str, Any]], label: str) -> str:
        return ", ".join(f"{row[label]} {number(row['mean'])}" for row in rows)

    yield "decision", details["decision"]
    if rung := details["rung"]:
        yield "rung", f"{rung} of {len(details['ladder'])}: {details['ladder'][rung - 1]['name']}"
        yield "unit", f"{details['name']}; {details['unit']}"
    if len(details["grains"]) > 1:
        for grain in details["grains"]:
            result = " ".join([grain["outcome"], ", ".join(grain["failures"])]) if grain["tried"] else "not tried"
            yield f"as a {grain['grain']}", result
    if course := details.get("time_course"):
        yield "patch at", means(course, "position")
    if doses := details.get("doses"):
        marked = (f"{row['dose']:+g}: {number(row['mean'])}{'' if row['undamaged'] else ' (damaged)'}" for row in doses)
        yield "effect by dose", ", ".join(marked)
    if baselines := details.get("baselines"):
        rivals = [{"name": rival["name"], **rival["effect"]} for rival in details["rivals"] if rival["effect"]]
        yield "other directions", means(baselines + rivals, "name")
