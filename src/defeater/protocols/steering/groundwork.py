"""The steps on unsteered activations: the load check, the feature's directions, and the positive control's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from defeater.backends.interface import Backend
from defeater.errors import InputError
from defeater.protocols.session import Session
from defeater.protocols.steering.arms import Unit, unit_length
from defeater.protocols.steering.design import surveyed
from defeater.record.record import Step
from defeater.study.item import Item
from defeater.study.language import Contrast, WordList
from defeater.study.model import Metric
from defeater.study.positions import Positions
from defeater.study.rule import Rule
from defeater.study.steering import Controls, Steer, SteeringStudy
from defeater.study.vectors import read_direction

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

REFERENCE_SEEDS = 2


def study_sae(session: Session, site: str, positions: Positions) -> "Dictionary":
    """The study's one SAE: the pinned file, or its recipe trained into the record."""
    spec = session.bench.study.sae
    assert spec
    if spec.train is None:
        return session.bench.sae
    return session.train([spec.train], [site], task_items=session.record.items("discovery"), positions=positions)[0]


def record_load_check(session: Session, sae: "Dictionary | None", site: str, steer: Steer, rule: Rule) -> Step:
    """The step "load", on the calibration items."""
    items, seeds = session.record.items("calibration"), steer.seeds or ()
    return session.record.step(
        "load", lambda: load_check(session.backend, sae, site, items, seeds, rule, surveyed(steer))
    )


def load_check(
    backend: Backend,
    sae: "Dictionary | None",
    site: str,
    items: Sequence[Item],
    seeds: Sequence[int],
    rule: Rule,
    positions: Positions = "all",
) -> Step:
    """The median norm where the edit is written, and by view of the site, its median norm and the SAE's FVU."""
    from defeater.backends.survey import Survey

    written = site.removesuffix(":update")
    views = [written]
    if sae and ":" not in written:
        with suppress(InputError):  # a module that changes the width has no update
            backend.width(f"{written}:update")
            views.append(f"{written}:update")
    survey = Survey(backend, items, seeds, positions)
    medians = dict(zip(views, survey.median_norms(views), strict=True))
    known = "update" if site != written else sae and sae.conventions.view
    if known and rule.name == "strict":
        views = views[-1:] if known == "update" else views[:1]
    unexplained = (
        zip(views, survey.unexplained(sae, views, [medians[view] for view in views]), strict=True) if sae else ()
    )
    return {"norm": medians[written], "medians": medians, "unexplained": dict(unexplained)}


def describe_unit(session: Session, study: SteeringStudy, sae: "Dictionary | None", site: str) -> Step:
    """The feature's latents and directions, and what the reference items say of the site."""
    from defeater.backends.survey import Survey, output_scale, rounding_error

    feature, backend, load = study.feature, session.backend, session.record.read("load")
    assert study.steer.seeds and study.steer.doses
    survey = Survey(
        backend, session.record.items("reference"), study.steer.seeds[:REFERENCE_SEEDS], surveyed(study.steer)
    )
    sample = survey.sample(site, load["medians"][site])
    step: dict[str, Any] = {"latents": list(feature.latents), "weights": feature.weights, "output_scale": 1.0}
    if sae is None:
        step |= {
            "rows": read_direction(session.bench.base / str(feature.vector), backend.width(site))[None],
            "sample": sample,
        }
    else:
        step |= _selected(session, study, sae, site) if feature.select else {}
        step["rows"] = sae.directions[step["latents"]].numpy()
        step |= {"density": survey.density(sae, site, load["medians"][site]), "output_scale": output_scale(sae, sample)}
    step["weights"] = list(step["weights"] or [1.0] * len(step["rows"]))

    push = Unit(site, load["norm"], step["rows"], np.array(step["weights"])).direction(step["rows"]) * load["norm"]
    return step | {"rounding": [rounding_error(sample, dose * push, backend.dtype) for dose in study.steer.doses]}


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
        for trace in backend.trace(pair, [site], "last" if steer.positions == "last" else surveyed(steer), steer.seeds):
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


def _selected(session: Session, study: SteeringStudy, sae: "Dictionary", site: str) -> Step:
    from defeater.protocols.selection import select

    rule, steer = study.feature.select, study.steer
    assert rule and steer.seeds and steer.positions is not None
    items = session.record.items("discovery")
    chosen = select(
        session.backend, sae, site, rule, items, steer.positions or "all", steer.seeds[:1], metric=study.metric
    )
    return chosen.model_dump(mode="json")


def _spaced(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(f" {word.strip()}" for word in words)
