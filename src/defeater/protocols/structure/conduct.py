"""The steps of a structure study, in order."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from defeater.backends.interface import UNSTEERED
from defeater.errors import InputError
from defeater.protocols.common.arms import unit_length
from defeater.protocols.common.loading import load_check
from defeater.protocols.running.session import Session
from defeater.protocols.structure import plan
from defeater.record.record import Step
from defeater.study.chord.items import figures
from defeater.study.selection import Selection
from defeater.study.structure import Profile, StructureStudy

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


def conduct(session: Session) -> None:
    record, study = session.record, session.bench.study
    assert isinstance(study, StructureStudy)
    saes = _saes(session, study)
    for n, profile in enumerate(study.profiles):
        record.step(f"load{n}", partial(load_check, session.backend, saes[n], profile.site, record.items("reference")))
    sites = plan.loaded_sites(record, study)
    readouts = plan.readouts(study, sites)
    session.measure("discovery", record.items("discovery"), [UNSTEERED], readouts)
    plan.discovered(record)
    for n, profile in enumerate(study.profiles):
        record.step(f"unit{n}", partial(_unit, session, profile, saes[n], sites[n]))
    found = plan.readers(record, study)

    items = record.held_out(record.seal({"thresholds": [reader.threshold for reader in found]}))
    session.measure("held-out", items, [UNSTEERED], readouts)
    for number, (first, second) in enumerate(map(study.ends, study.relations)):
        arms = plan.switches(study, found, first, second)
        session.measure(f"switched{number}", items, arms, {"second": readouts[f"profile{second}"]})


def _saes(session: Session, study: StructureStudy) -> "list[Dictionary]":
    """By profile. A recipe is trained at all the sites that use it, from one pass over the model."""
    fields = [study.sae_field(n) for n in range(len(study.profiles))]
    wanted = list(zip(fields, (profile.site for profile in study.profiles), strict=True))
    task_items = session.record.items("discovery") + session.record.items("training")
    saes: dict[tuple[str, str], Dictionary] = {}
    for number, (field, spec) in enumerate(study.saes().items()):
        if sites := list(dict.fromkeys(site for user, site in wanted if user == field)):
            family = (
                session.train([(site, spec.train) for site in sites], f"saes{number}", task_items=task_items)
                if spec.train
                else [session.bench.read_sae(field)] * len(sites)
            )
            saes |= {(field, site): sae for site, sae in zip(sites, family, strict=True)}
    return [saes[key] for key in wanted]


def _unit(session: Session, profile: Profile, sae: "Dictionary", site: str) -> Step:
    from defeater.protocols.search.profiles import observe
    from defeater.protocols.search.selection import choose

    items, rule = session.record.items("discovery"), Selection(variable=profile.column, count=profile.latents)
    [observed] = observe(session.backend, items, [site], profile.position)
    try:
        chosen = choose(sae, observed, items, rule, figures(items, profile.column))
    except InputError:  # too few latents go with the variable, which is a result
        return {"latents": [], "direction": np.zeros(sae.d_in)}
    rows = unit_length(sae.directions[list(chosen.latents)].double().cpu().numpy())
    return chosen.model_dump(mode="json") | {"direction": unit_length(np.array(chosen.weights) @ rows)}
