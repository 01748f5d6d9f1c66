"""The lab in the terminal: a column for each candidate."""

from typing import Any

from rich.table import Table
from rich.text import Text

from defeater.reporting.terminal.parts import grid, say
from defeater.reporting.text import literal, number
from defeater.rules.gates.wording import PERMITTED
from defeater.rules.verdict import Result

_MARKS = {Result.MET: ("", "green"), Result.REFUTED: (" ✗", "bold red"), Result.OPEN: (" ?", "yellow")}


def _cell(value: float | None, result: Result) -> Text:
    mark, style = _MARKS[result]
    return Text(f"{number(value) or result}{mark}", style)


def _classic(table: Table, document: dict[str, Any]) -> None:
    results = document["results"]
    table.add_row(
        "translation", "", *(_cell(None, Result.MET if r["translation_ok"] else Result.REFUTED) for r in results)
    )
    for measure, least in document["thresholds"].items():
        cells = (_cell(r[measure], Result.MET if r[measure] >= least else Result.REFUTED) for r in results)
        table.add_row(measure.replace("_", " "), f">= {least:g}", *cells)


def _strict(table: Table, document: dict[str, Any]) -> list[str]:
    """Returns the checks that the lab has nothing for."""
    inapplicable = []
    for row in zip(*(result["criteria"] for result in document["results"]), strict=True):
        first = row[0]
        if first["result"] is Result.NOT_APPLICABLE:
            inapplicable.append(first["name"])
        elif "." not in first["id"]:
            table.add_row(Text(first["name"], "bold"), "", *(_cell(None, gate["result"]) for gate in row))
        else:
            cells = (_cell(check["value"], check["result"]) for check in row)
            table.add_row(f"  {first['name']}", number(first["threshold"]), *cells)
    return inapplicable


def show(document: dict[str, Any]) -> None:
    results = document["results"]
    table = grid("", "limit", *(result["candidate"] for result in results))
    say(f"The {document['rule']} gates, seed {document['seed']}, {document['samples_per_regime']} samples a regime", "")
    if document["rule"] == "classic":
        _classic(table, document)
        say(table, "")
    else:
        inapplicable = _strict(table, document)
        say(table, "", literal(f"✗ refuted, ? open. Not applicable here: {'; '.join(inapplicable)}.", "dim"), "")
    for result in results:
        failed = f" ({', '.join(result['failed_gates'])})" if result["failed_gates"] else ""
        said = (
            result["decision"] + failed
            if result["decision"] == PERMITTED or "reason" not in result
            else result["reason"]
        )
        say(Text.assemble((result["candidate"], "bold"), f": {said[0].lower()}{said[1:]}"))
    say("", literal(document["interpretation"], "dim"))
