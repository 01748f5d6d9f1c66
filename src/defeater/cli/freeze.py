from typing import Annotated

import typer

from defeater.cli.common import AsJson, Device, Folder, print_json

Amend = Annotated[str | None, typer.Option(metavar="REASON", help="Replace the lock of a changed study, on record.")]


def freeze(folder: Folder, amend: Amend = None, device: Device = None, as_json: AsJson = False) -> None:
    """Validate a study, pin its weights, and write its lock."""
    from defeater.record.files import sha256
    from defeater.record.lock import LOCK
    from defeater.workflows.freeze import freeze

    lock = freeze(folder, amend=amend, device=device)
    digest = sha256(folder / LOCK)
    if as_json:
        print_json({"lock": digest} | lock.model_dump(mode="json"))
        return
    print(f"Frozen: {folder / LOCK} (SHA-256 {digest})")
    if lock.amendment:
        print(f"It is an amendment. Held-out items had {'' if lock.amendment.held_out_seen else 'not '}been seen.")
    print(f"Next: defeater run {folder}")
