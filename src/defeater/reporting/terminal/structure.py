"""A structure study's verdict in the terminal: every case of every check."""

from defeater.reporting.terminal.parts import criteria_table, say
from defeater.rules.verdict import Finding, Verdict


def show(verdict: Verdict) -> None:
    cases = [
        Finding(check["id"], c["case"], c["result"], c["value"], None, c["lower"], c["upper"], check["needs"])
        for check in verdict.details.get("checks", ())
        for c in check["cases"]
    ]
    if findings := cases or verdict.criteria:
        say(criteria_table(findings), "")
