"""Verdicts in the terminal. Users' and models' text is never read as markup or as control codes."""

import re
import sys
from importlib import import_module
from importlib.util import find_spec

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from defeater.rules.verdict import Finding, Outcome, Result, Verdict

_OUTCOME_STYLES = {Outcome.PASS: "bold black on green", Outcome.FAIL: "bold white on red"}
_RESULT_STYLES = {Result.MET: "green", Result.REFUTED: "bold red", Result.OPEN: "yellow"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def literal(text: object, style: str = "") -> Text:
    """Text that shows its control characters as escapes."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def say(*parts: RenderableType, indent: int = 0) -> None:
    # In a file or a pipe nothing is wrapped, so that it can be searched.
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)
    for part in parts or [""]:
        console.print(Padding.indent(part, indent) if indent else part)


def grid(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return table


def criteria_table(criteria: list[Finding]) -> Table:
    table = grid("", "criterion", "result", "value", "bounds", "needs", numeric=("value",))
    for finding in criteria:
        bounded = finding.lower is not None or finding.upper is not None
        table.add_row(
            literal(finding.id),
            literal(finding.name),
            literal(finding.result, _RESULT_STYLES.get(finding.result, "dim")),
            number(finding.value),
            f"{number(finding.lower)} .. {number(finding.upper)}" if bounded else "",
            literal(finding.needs),
        )
    return table


def show_verdict(verdict: Verdict) -> None:
    """The outcome, then the body that the module `reporting.<kind>` draws (or else the criteria), then the caveats."""
    badge = f" {'EXPLORATORY ' * verdict.details.get('exploratory', False)}{verdict.outcome} "
    style = _OUTCOME_STYLES.get(verdict.outcome, "bold black on yellow")
    say(
        Text.assemble((badge, style), " ", literal(verdict.details.get("claim", ""), "bold")),
        literal(verdict.reason),
        "",
    )
    if find_spec(name := f"defeater.reporting.{verdict.details.get('kind')}"):
        import_module(name).show(verdict)
    elif verdict.criteria:
        say(criteria_table(verdict.criteria), "")
    say(*(literal(f"Note: {note}", "dim") for note in verdict.notes))
