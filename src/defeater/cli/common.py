"""Arguments, output and exit codes that commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    from defeater.rules.verdict import Verdict

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, or auto to spread one model over all GPUs.", show_default=False)
]
ScorerName = Annotated[
    str | None,
    typer.Option("--scorer", metavar="FILE.py:NAME", help="Execute the scoring function that the study names."),
]

UNFINISHED = 4
_EXIT_CODES = {"PASS": 0, "FAIL": 10, "INCONCLUSIVE": 11, "INVALID": 12, "NOT RUN": 13}


def print_json(document: Any) -> None:
    from defeater.record.files import plain

    print(json.dumps(plain(document), indent=2))


def conclude(verdict: "Verdict", as_json: bool) -> NoReturn:
    """Print the verdict, and exit with its code."""
    if as_json:
        print_json(verdict.as_json())
    else:
        from defeater.reporting.terminal.verdict import show_verdict

        show_verdict(verdict)
    raise typer.Exit(_EXIT_CODES[verdict.outcome])


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)
