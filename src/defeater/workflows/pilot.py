"""Size a study from its calibration items, frozen or not. Its folder is left as it was."""

import math
import tempfile
import time
from os import PathLike
from pathlib import Path
from typing import Any

from defeater.errors import InputError, blaming
from defeater.protocols.common import design
from defeater.protocols.running.bench import Equipment, Scorer
from defeater.protocols.running.session import Session
from defeater.protocols.steering.pilot import rehearse
from defeater.study.base import STUDY_FILE
from defeater.study.load import load_study
from defeater.study.steering import SteeringStudy
from defeater.workflows.freeze import draw_up
from defeater.workflows.scorer import checked_scorer


def pilot(
    folder: str | PathLike[str],
    *,
    effect: float | None = None,
    model: Any = None,
    scorer: Scorer | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """The dose curve, the power and size at a true `effect` (default: the calibration effect), time and memory."""
    folder, began = Path(folder), time.monotonic()
    if effect is not None and not math.isfinite(effect):
        raise InputError(f"{effect} is not a size of effect", "Give a number in the score's units.", field="--effect")
    study = load_study(folder)
    with blaming(folder / STUDY_FILE), tempfile.TemporaryDirectory() as scratch:
        if not isinstance(study, SteeringStudy):
            fix = "Pilot one of its claims as a steering study with the same items."
            raise InputError(f"a pilot sizes a steering study, and this is of kind {study.kind!r}", fix, field="kind")
        if len(design.units(study.read_items(folder)["calibration"])) < 2:
            raise InputError("one item shows no spread", "Give five or more.", field="items.calibration")
        draft = draw_up(study, folder, Equipment(device, model, scorer), binding=False)
        record = draft.commit(Path(scratch))
        checked_scorer(record, scorer)
        with record.journal.writing():
            return {"claim": study.claim} | rehearse(Session(record, draft.bench), draft.items, effect, began)
