"""The whole path on a real small model: one SAE, two plausible labels, two verdicts."""

import shutil
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from defeater.errors import InputError
from defeater.progress import console
from defeater.record.record import is_frozen
from defeater.rules.verdict import Verdict
from defeater.study.base import STUDY_FILE
from defeater.workflows.freeze import freeze
from defeater.workflows.init import TEMPLATES, copy_into, template_files
from defeater.workflows.run import run
from defeater.workflows.train import train

# Each is the steering template's items with a study file of its own, which holds the rule that picks its latent.
_STUDIES = sorted((TEMPLATES.parent / "demo").glob("*.toml"), reverse=True)
_TEMPLATE = "steering"
_SAE = "sae"


def demo(folder: str | PathLike[str] = "defeater-demo", *, device: str | None = None) -> dict[str, Verdict]:
    """The verdicts by study. Calling it again resumes."""
    return dict(demonstrate(Path(folder), device))


def demonstrate(folder: Path, device: str | None) -> Iterator[tuple[str, Verdict]]:
    ours = {_SAE, *(study.stem for study in _STUDIES)}
    if folder.exists() and (folder.is_file() or any(path.name not in ours for path in folder.glob("[!.]*"))):
        raise InputError("it holds other things than the demo", "Name a new folder.", folder)
    if unfrozen := [study for study in _STUDIES if not is_frozen(folder / study.stem)]:
        console.print("Training a small SAE on text that distilgpt2 writes itself.")
        # With the template's recipe, site and discovery items, and none of its held-out prompts.
        [trained] = train(TEMPLATES / _TEMPLATE, folder / _SAE, device=device)
        for study in unfrozen:
            copy_into(folder / study.stem, template_files(_TEMPLATE))
            copy_into(folder / study.stem / _SAE, trained.folder.iterdir())
            shutil.copyfile(study, folder / study.stem / STUDY_FILE)
    for study in _STUDIES:
        console.print(f"Freezing and running {folder / study.stem}.")
        freeze(folder / study.stem, device=device)
        yield study.stem, run(folder / study.stem, device=device)
