"""Start a study from a template."""

import shutil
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
    sources = [path for path in (TEMPLATES / template).iterdir() if path.is_file()]
    for target in (folder / source.name for source in sources):
        if target.exists() or target.is_symlink():
            raise InputError("it exists already", "Name a new or empty folder.", target)
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        shutil.copyfile(source, folder / source.name)
    return folder
