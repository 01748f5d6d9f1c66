"""The feature under test: its latents, its directions, and what the reference items say of its site."""

from typing import TYPE_CHECKING, Any

import numpy as np

from defeater.protocols.common.arms import Unit
from defeater.protocols.common.design import REFERENCE_SEEDS
from defeater.protocols.running.session import Session
from defeater.record.record import Step
from defeater.study.positions import surveyed
from defeater.study.steering import SteeringStudy
from defeater.study.vectors import read_direction

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


def describe_unit(session: Session, study: SteeringStudy, sae: "Dictionary | None", site: str) -> Step:
    """The feature's latents and directions, and what the reference items say of the site."""
    from defeater.backends.survey import Survey, output_scale, rounding_error

    feature, backend, load = study.feature, session.backend, session.record.read("load")
    assert study.steer.seeds and study.steer.doses
    survey = Survey(
        backend, session.record.items("reference"), study.steer.seeds[:REFERENCE_SEEDS], surveyed(study.steer.positions)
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


def _selected(session: Session, study: SteeringStudy, sae: "Dictionary", site: str) -> Step:
    from defeater.protocols.search.selection import select

    rule, steer = study.feature.select, study.steer
    assert rule and steer.seeds and steer.positions is not None
    items = session.record.items("discovery")
    chosen = select(
        session.backend, sae, site, rule, items, steer.positions or "all", steer.seeds[:1], metric=study.metric
    )
    return chosen.model_dump(mode="json")
