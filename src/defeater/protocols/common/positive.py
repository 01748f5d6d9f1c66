"""The positive control, which tests the harness whatever the study claims."""

from collections.abc import Sequence

import numpy as np

from defeater.errors import InputError
from defeater.protocols.common.arms import unit_length
from defeater.protocols.running.session import Session
from defeater.study.item import Item
from defeater.study.language import Contrast, WordList
from defeater.study.model import Metric
from defeater.study.positions import surveyed
from defeater.study.steering import Controls, Steer
from defeater.study.vectors import read_direction


def positive_direction(
    session: Session, items: Sequence[Item], site: str, steer: Steer, controls: Controls, metric: Metric
) -> np.ndarray:
    """A direction known to raise the score: a declared vector, a prompt pair's difference, or the mean gradient."""
    assert steer.seeds and steer.positions is not None
    backend, site = session.backend, site.removesuffix(":update")
    if isinstance(controls.positive, str):
        return read_direction(session.bench.base / controls.positive, backend.width(site))
    if controls.positive:
        pair = [Item("positive", prompt) for prompt in controls.positive]
        sums = np.zeros((2, backend.width(site)))
        for trace in backend.trace(
            pair, [site], "last" if steer.positions == "last" else surveyed(steer.positions), steer.seeds
        ):
            sums[trace.item] += trace.activations[0].mean(0).cpu().numpy()
        return unit_length(sums[0] - sums[1])
    if isinstance(metric, WordList):  # sampling has no gradient, but the chance of saying the words next has
        metric = Contrast(target=_spaced(metric.target), contrast=_spaced(metric.contrast))
    gradient = backend.gradient(items, site, steer.positions or "last", metric, steer.seeds[:1])
    if gradient is None:
        fix = "Declare a prompt pair or a vector file there, and amend the study."
        raise InputError("the score's gradient cannot be computed on this device", fix, field="controls.positive")
    # Where the score does not depend on the site at all, the control is to fail, and not to be NaN.
    return unit_length(gradient) if gradient.any() else gradient


def _spaced(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(f" {word.strip()}" for word in words)
