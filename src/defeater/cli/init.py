from typing import Annotated

import typer

from defeater.cli.common import AsJson, Folder, print_json

_TEMPLATES = "steering, sdxl-mouth, cifar, audit, chord, impostor, orienting, outcome, commitment, care or structure."


def init(
    folder: Folder, template: Annotated[str, typer.Option(help=_TEMPLATES)] = "steering", as_json: AsJson = False
) -> None:
    """Write a commented study that runs as it is."""
    from defeater.workflows.init import init

    init(folder, template)
    if as_json:
        print_json({"folder": str(folder), "template": template})
    else:
        print(f"Wrote {folder / 'study.toml'}. Make it yours, then: defeater freeze {folder}")
