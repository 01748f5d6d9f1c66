"""The user's own scoring function. A study names it; only the caller can make it run."""

import inspect
import runpy
from pathlib import Path

from defeater.errors import ChangedError, InputError
from defeater.protocols.running.bench import Scorer
from defeater.record.files import sha256
from defeater.record.record import Record
from defeater.study.language import Function


def import_scorer(name: str, folder: Path) -> Scorer:
    """Execute `file.py:function`, the file being in the study's folder or where the path says."""
    file, _, function = name.rpartition(":")
    path = folder / file if (folder / file).is_file() else Path(file)
    if not path.is_file():
        raise InputError(
            f"{name!r} does not name a file and a function", "Write it as scorer.py:score.", field="--scorer"
        )
    try:
        scorer: Scorer = runpy.run_path(str(path))[function]
    except Exception as error:
        raise InputError(f"{function!r} cannot be imported ({error!r})", "Mend the file.", path) from error
    return scorer


def checked_scorer(record: Record, scorer: Scorer | None) -> Scorer | None:
    """The scorer, if it is the one that the lock names."""
    for field, metric in record.study.metrics().items():
        if not isinstance(metric, Function):
            continue
        if scorer is None:
            raise InputError(
                f"this study scores with the function {metric.name}, and a study's code runs only if you hand it over",
                f"Read it, then add --scorer {metric.name}, or in Python pass it as `scorer=`.",
                record.folder,
                f"{field}.name",
            )
        same = getattr(scorer, "__name__", None) == metric.name.rpartition(":")[2]
        if same and (frozen := record.lock.inputs.get(f"{field}.name")):
            source = Path(inspect.getfile(inspect.unwrap(scorer)))
            same = source.is_file() and sha256(source) == frozen.sha256
        if not same:
            cause = f"the scorer given is not {metric.name}, which the lock names"
            raise ChangedError(cause, "Pass that function, from that file.", record.folder, f"{field}.name")
    return scorer
