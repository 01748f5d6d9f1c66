"""Start a study from a template."""

import shutil
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from defeater.errors import InputError, nearest

TEMPLATES = Path(__file__).parents[1] / "study" / "templates"


def init(folder: str | PathLike[str], template: str = "steering") -> Path:
    """Copy a commented study that runs as written. Nothing that is there already is overwritten."""
    folder, names = Path(folder), sorted(path.name for path in TEMPLATES.iterdir() if (path / "study.toml").is_file())
    if template not in names:
        fix = f"{nearest(template, names)}The templates are: {', '.join(names)}."
        raise InputError(f"there is no template {template!r}", fix, field="--template")
    sources = template_files(template)
    for target in (folder / source.name for source in sources):
        if target.exists() or target.is_symlink():
            raise InputError("it exists already", "Name a new or empty folder.", target)
    copy_into(folder, sources)
    return folder


def template_files(template: str) -> list[Path]:
    """Its own, and those that the templates share, unless it has one of that name."""
    files = {path.name: path for place in (TEMPLATES, TEMPLATES / template) for path in place.iterdir()}
    return [path for path in files.values() if path.is_file()]


def copy_into(folder: Path, sources: Iterable[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        shutil.copyfile(source, folder / source.name)
