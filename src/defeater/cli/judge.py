from pathlib import Path
from typing import Annotated

import typer

from defeater.cli.common import AsJson, conclude

Threshold = float | None


def judge(
    table: Annotated[Path, typer.Argument(help="CSV with the columns arm, role, item, seed, effect, collateral.")],
    rule: Annotated[str | None, typer.Option(metavar="NAME", help="strict (the default) or classic.")] = None,
    min_effect: Annotated[Threshold, typer.Option(help="The least effect that counts.")] = None,
    max_collateral: Annotated[Threshold, typer.Option(help="The most collateral allowed.")] = None,
    min_seed_effect: Annotated[Threshold, typer.Option(help="Classic rule; default: half of --min-effect.")] = None,
    tolerance: Annotated[Threshold, typer.Option(help="Strict rule; default: a tenth of --min-effect.")] = None,
    seed: Annotated[int | None, typer.Option(help="Classic rule: draws the sign flips; default: 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Apply a steering rule to measurements made elsewhere.

    An export carries its study's rule and thresholds, which the options override.
    """
    from defeater.workflows.judge import judge

    thresholds = {"min_effect": min_effect, "max_collateral": max_collateral, "min_seed_effect": min_seed_effect}
    conclude(judge(table, name=rule, **thresholds, tolerance=tolerance, seed=seed), as_json)
