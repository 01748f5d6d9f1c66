"""Lines and tables. Users' and models' text is never read as markup or as control codes."""

import sys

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
