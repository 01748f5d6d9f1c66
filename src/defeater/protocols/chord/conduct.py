"""The phases of a chord study, in order."""

from typing import TYPE_CHECKING

from defeater.backends.interface import UNSTEERED, Score
from defeater.protocols.chord import family
from defeater.protocols.chord.arms import Arms
from defeater.protocols.chord.discovery import discover
from defeater.protocols.chord.evidence import climb
from defeater.protocols.chord.held_out import HeldOut
from defeater.protocols.chord.readouts import ANSWERS, OUTCOME, damage, on_reference, on_task
from defeater.protocols.chord.stored import Stored
from defeater.protocols.common.choices import POSITIVE_DOSES, dose_arm
from defeater.protocols.common.design import reference_halves
from defeater.protocols.common.positive import positive_direction
from defeater.protocols.running.session import Session
from defeater.record.record import Step
from defeater.rules.gates.judge import judge
from defeater.rules.verdict import Outcome
from defeater.study.chord.dossier import read_source
from defeater.study.steering import Controls

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary

_GRADIENT_ITEMS = 32  # the positive control needs only a direction that works, and a backward pass is dear


def conduct(session: Session) -> None:
    record, stored = session.record, Stored(session.record)
    study = stored.study
    session.measure("behaviour", record.items("discovery"), [UNSTEERED], {"score": Score(OUTCOME)})
    if not stored.does_task():
        return

    sessions = [session, *(Session(record, session.bench.on(field)) for field in list(study.models())[1:])]
    ready = family.from_files(session.bench)
    members = family.members(study, ready)
    saes = family.obtain(sessions, members, ready)
    record.step("load", lambda: _survey(session, saes[0], study.unit.site))
    stored.check_load()
    record.step("units", lambda: discover(sessions, members, saes).model_dump(mode="json"))
    arms = Arms(study, stored.discovery, saes, record.step("positive", lambda: _positive(session, stored))["direction"])
    _try_doses(session, arms)
    chosen = stored.choices()
    if all("not_run" in plan for plan in chosen["grains"]):
        return

    held_out = HeldOut(sessions, arms, record.seal(chosen))
    held_out.read()
    found, _ = climb(stored, held_out.measure)
    # Only now may the term leave private.toml. It goes on record, so that a bundle gives the same sentence.
    if not record.lock.exploratory and judge(found).outcome is Outcome.PASS:
        record.step("term", lambda: {"term": read_source(record.base).term})


def _survey(session: Session, sae: "Dictionary", site: str) -> Step:
    from defeater.backends.survey import Survey

    survey = Survey(session.backend, session.record.items("reference"), (0,))
    [median] = survey.median_norms([site])
    return {"unexplained": survey.unexplained(sae, [site], [median])[0], "density": survey.density(sae, site, median)}


def _positive(session: Session, stored: Stored) -> Step:
    study, items = stored.study, session.record.items("discovery")
    pairs = range(0, len(items), 2 * max(1, len(items) // _GRADIENT_ITEMS))
    some = [item for start in pairs for item in items[start : start + 2]]
    return {"direction": positive_direction(session, some, study.unit.site, on_task(study), Controls(), OUTCOME)}


def _try_doses(session: Session, arms: Arms) -> None:
    record, study = session.record, arms.study
    units = {f"grain-{n}": candidate.unit for n, candidate in enumerate(arms.discovery.candidates, 1) if candidate}
    task, neutral = (
        [UNSTEERED, *(arm for name, unit in units.items() for arm in arms.curve(name, unit, steer, study.steer.doses))]
        for steer in (on_task(study), on_reference(study))
    )
    task += [arms.along(dose_arm("positive", dose), arms.positive, dose) for dose in POSITIVE_DOSES]
    session.measure("calibration", record.items("discovery"), task, {"score": Score(OUTCOME), "answers": ANSWERS})
    admitting, _ = reference_halves(record.items("reference"))
    session.measure("calibration-collateral", admitting, neutral, {"damage": damage(study)})
