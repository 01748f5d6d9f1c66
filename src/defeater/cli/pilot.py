from typing import Annotated

import typer

from defeater.cli.common import AsJson, Device, Folder, ScorerName, print_json

Effect = Annotated[
    float | None, typer.Option(help="The true effect to plan for. Default: the calibration effect, which flatters.")
]


def pilot(
    folder: Folder, effect: Effect = None, device: Device = None, scorer: ScorerName = None, as_json: AsJson = False
) -> None:
    """Size a study on its calibration items. Gives the dose curve, power, items needed, time and memory."""
    from defeater.reporting.terminal.pilot import show
    from defeater.workflows.pilot import pilot
    from defeater.workflows.scorer import import_scorer

    function = import_scorer(scorer, folder) if scorer else None
    (print_json if as_json else show)(pilot(folder, effect=effect, scorer=function, device=device))
