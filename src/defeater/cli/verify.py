from pathlib import Path
from typing import Annotated

import typer

from defeater.cli.common import UNFINISHED, AsJson, Device, Folder, ScorerName, print_json

Roots = Annotated[Path | None, typer.Option(metavar="FILE.pem", help="Timestamp authorities that you trust.")]
Recompute = Annotated[bool, typer.Option("--recompute", help="Also load the model and measure a sample again.")]


def verify(
    folder: Folder,
    recompute: Recompute = False,
    roots: Roots = None,
    device: Device = None,
    scorer: ScorerName = None,
    as_json: AsJson = False,
) -> None:
    """Check every hash and derive the verdict again, offline."""
    from defeater.reporting.terminal.parts import say
    from defeater.reporting.text import literal
    from defeater.workflows.scorer import import_scorer
    from defeater.workflows.verify import verify

    function = import_scorer(scorer, folder) if scorer else None
    found = verify(folder, roots=roots, recompute=recompute, scorer=function, device=device)
    verdict = found.verdict
    if as_json:
        account = {
            "finished": bool(verdict),
            "lock": found.lock,
            "checked": found.checked,
            "not_checked": found.not_checked,
        }
        print_json((verdict.as_json() if verdict else {}) | account)
    else:
        state = f"The verdict is {verdict.outcome}: {verdict.details['claim']}" if verdict else "The run is unfinished."
        say(literal(f"Intact. {state}", "bold"), f"Lock: {found.lock}")
        for heading, lines in (
            ("Checked", found.checked),
            ("Not checked", found.not_checked),
            ("Notes", verdict.notes if verdict else []),
        ):
            if lines:
                say("", f"{heading}:")
                say(*map(literal, lines), indent=2)
    raise typer.Exit(0 if verdict else UNFINISHED)
