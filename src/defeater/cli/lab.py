from typing import Annotated

import typer

from defeater.cli.common import AsJson, print_json


def lab(
    rule: Annotated[str, typer.Option(metavar="NAME", help="strict or classic.")] = "strict",
    seed: Annotated[int, typer.Option(help="Draws the world.")] = 168,
    n: Annotated[int, typer.Option("--n", help="Samples in each regime, at least 200.")] = 900,
    as_json: AsJson = False,
) -> None:
    """Put four synthetic candidates through the five gates. Needs no model."""
    from defeater.workflows.lab import lab

    document = lab(rule, seed, n)
    if as_json:
        print_json(document)
    else:
        from defeater.reporting.terminal.lab import show

        show(document)
