"""What freezing refuses in a steering study, so that nothing bad is first met in mid-run."""

from defeater.errors import InputError, blaming
from defeater.protocols.common import design
from defeater.protocols.common.checks import check_items, check_latents, check_positive, check_site, check_size
from defeater.protocols.running.bench import Bench
from defeater.study.base import HELD_OUT
from defeater.study.item import Item
from defeater.study.items import refuse_overlap
from defeater.study.steering import SteeringStudy
from defeater.study.vectors import read_direction


def check(bench: Bench, items: dict[str, list[Item]], binding: bool) -> SteeringStudy:
    study = bench.study
    assert isinstance(study, SteeringStudy)
    feature, rule = study.feature, study.rule.resolved()
    steer, controls = (
        design.resolved_steer(study.steer, study.model, study.metric),
        design.resolved_controls(study.controls, rule),
    )
    if feature.vector is None and study.sae is None:
        raise InputError("latents need an SAE", "Add [sae] with a `source`, or a [sae.train] recipe.", field="sae")
    if feature.select:
        if "discovery" not in items:
            raise InputError("a selection rule needs items of its own", "Add discovery items.", field="items.discovery")
        with blaming(field="feature.select"):
            refuse_overlap({HELD_OUT: items[HELD_OUT], "discovery": feature.select.labelled(items["discovery"])[0]})
            text = " ".join(item.prompt[1:] for item in items["discovery"]).casefold()
            if (words := feature.select.words) and not any(word.strip().casefold() in text for word in words):
                raise InputError(
                    f"no discovery item uses any of {list(words)}", "Add some that do, past their first word."
                )

    with blaming(field="feature.site"):
        site = check_site(bench, feature.site)
    if feature.vector:
        read_direction(bench.base / feature.vector, bench.backend.width(site))
    elif study.sae and study.sae.train:
        check_latents(feature.latents, study.sae.train.width, None)
    else:
        check_latents(feature.latents, bench.sae.width, bench.sae)
    check_items(bench, items, site, steer, study.metric)
    if rule.name == "strict":
        check_positive(bench, controls, study.metric, site, items[HELD_OUT])
    if binding:
        check_size(items, steer, controls, rule)
    resolved = {
        "feature": feature.model_copy(update={"site": site}),
        "steer": steer,
        "controls": controls,
        "rule": rule,
    }
    return study.model_copy(update=resolved)
