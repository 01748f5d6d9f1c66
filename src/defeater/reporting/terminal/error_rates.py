"""The table of error rates in the terminal."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from defeater.reporting.terminal.parts import grid, say

Row = dict[str, Any]


def _grouped(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {name: [row for row in rows if row[key] == name] for name in dict.fromkeys(row[key] for row in rows)}


def _table(title: str, rows: list[Row], column: str, rate: str, truth: Callable[[Row], str]) -> None:
    columns = list(_grouped(rows, column))
    table = grid(title, "truth", *columns, "")
    for name, world in _grouped(rows, "name").items():
        cells = {
            row[column]: Text.assemble(f"{100 * row[rate]:5.1f} ", (f"{row['lower']:.1%}-{row['upper']:.1%}", "dim"))
            for row in world
        }
        about = Text(world[0]["description"], "dim")
        table.add_row(name, truth(world[0]), *(cells.get(key, "") for key in columns), about)
    say(table, "")


def show(document: dict[str, Any]) -> None:
    for family, rows in _grouped(document["worlds"] + document["limits"], "family").items():
        _table(f"{family}: % passed", rows, "rule", "pass_rate", lambda row: row["truth"])
    if document["audits"]:
        _table("audit: % of labels", document["audits"], "measure", "rate", lambda _: "")
    if document["limits"]:
        say("The limits are worlds at or past the edge of what a PASS assumes. No rule is held to 5% there.")
    say("Each rate is followed by its 95% Monte-Carlo interval. Where the truth is null or fault, a pass is an error.")
