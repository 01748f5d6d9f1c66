from typing import Annotated

import typer

from defeater.cli.common import AsJson, Folder, print_json

Authority = Annotated[str, typer.Option(metavar="URL", help="An RFC 3161 authority. It is sent only hashes.")]


def stamp(folder: Folder, authority: Authority, as_json: AsJson = False) -> None:
    """Get an outside timestamp of the lock and of the receipt."""
    from defeater.workflows.stamp import stamp

    stamped = stamp(folder, authority)
    if as_json:
        print_json({"stamped": stamped})
    else:
        print(f"Stamped {' and '.join(stamped)}." if stamped else "There is nothing new to stamp.")
