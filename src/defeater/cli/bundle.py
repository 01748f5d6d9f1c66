from pathlib import Path
from typing import Annotated

import typer

from defeater.cli.common import AsJson, Folder, print_json


def bundle(
    folder: Folder, out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")], as_json: AsJson = False
) -> None:
    """Copy a finished study for a stranger, less what is private."""
    from defeater.workflows.bundle import bundle

    withheld = bundle(folder, out)
    if as_json:
        print_json({"bundle": str(out), "withheld": withheld})
    else:
        print(f"Wrote {out}. Withheld: {', '.join(withheld) or 'nothing'}.\nAnyone can check it: defeater verify {out}")
