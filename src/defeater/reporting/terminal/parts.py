"""Lines and tables. Users' and models' text is never read as markup or as control codes."""

import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table

from defeater.reporting.text import literal, number
from defeater.rules.verdict import Finding, Result

_RESULT_STYLES = {Result.MET: "green", Result.REFUTED: "bold red", Result.OPEN: "yellow"}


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


def facts_table(facts: Iterable[tuple[str, str]]) -> Table:
    table = grid("", "")
    table.show_header = False
    for name, text in facts:
        table.add_row(literal(name, "dim"), literal(text))
    return table


def span(lower: float | None, upper: float | None) -> str:
    return "" if lower is None and upper is None else f"{number(lower)} .. {number(upper)}"


def criteria_table(criteria: list[Finding]) -> Table:
    table = grid("", "criterion", "result", "value", "bounds", "needs", numeric=("value",))
    for finding in criteria:
        table.add_row(
            literal(finding.id),
            literal(finding.name),
            literal(finding.result, _RESULT_STYLES.get(finding.result, "dim")),
            number(finding.value),
            span(finding.lower, finding.upper),
            literal(finding.needs),
        )
    return table
