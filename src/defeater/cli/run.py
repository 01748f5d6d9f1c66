from typing import Annotated

import typer

from defeater.cli.common import AsJson, Device, Folder, ScorerName, conclude

Workers = Annotated[
    str | None,
    typer.Option(metavar="WHERE", help="Spread the work: gpus, a list such as cuda:0,cuda:1, ray, or a Ray address."),
]
Explore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="After the verdict, run again with this setting changed, as exploratory: 'feature.latents=[7]'.",
    ),
]


def run(
    folder: Folder,
    device: Device = None,
    workers: Workers = None,
    scorer: ScorerName = None,
    explore: Explore = None,
    as_json: AsJson = False,
) -> None:
    """Run or resume a frozen study, and print its verdict."""
    from defeater.workflows.exploratory import run_exploratory
    from defeater.workflows.run import run
    from defeater.workflows.scorer import import_scorer

    function = import_scorer(scorer, folder) if scorer else None
    if explore:
        conclude(run_exploratory(folder, explore, scorer=function, device=device), as_json)
    conclude(run(folder, scorer=function, device=device, workers=workers), as_json)
