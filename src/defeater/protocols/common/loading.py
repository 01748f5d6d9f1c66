"""Getting hold of a study's SAE, and the load check: does it describe the site?"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from defeater.backends.interface import Backend
from defeater.errors import InputError
from defeater.protocols.running.session import Session
from defeater.record.record import Step
from defeater.study.item import Item
from defeater.study.positions import Positions, surveyed
from defeater.study.rule import Rule
from defeater.study.steering import Steer

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


def study_sae(session: Session, site: str, positions: Positions) -> "Dictionary":
    """The study's one SAE: the pinned file, or its recipe trained into the record."""
    spec = session.bench.study.sae
    assert spec
    if spec.train is None:
        return session.bench.sae
    return session.train(
        [(site, spec.train)], "saes", task_items=session.record.items("discovery"), positions=positions
    )[0]


def record_load_check(session: Session, sae: "Dictionary | None", site: str, steer: Steer, rule: Rule) -> Step:
    """The step "load", on the calibration items."""
    items, seeds = session.record.items("calibration"), steer.seeds or ()
    return session.record.step(
        "load",
        lambda: load_check(session.backend, sae, site, items, seeds, surveyed(steer.positions), rule.name == "strict"),
    )


def load_check(
    backend: Backend,
    sae: "Dictionary | None",
    site: str,
    items: Sequence[Item],
    seeds: Sequence[int] = (0,),
    positions: Positions = "all",
    strict: bool = True,
) -> Step:
    """The median norm where the edit is written, and by view of the site, its median norm and the SAE's FVU.

    A `strict` check holds an SAE that says which view it reads to that view.
    """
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
    if known and strict:
        views = views[-1:] if known == "update" else views[:1]
    unexplained = (
        zip(views, survey.unexplained(sae, views, [medians[view] for view in views]), strict=True) if sae else ()
    )
    return {"norm": medians[written], "medians": medians, "unexplained": dict(unexplained)}
