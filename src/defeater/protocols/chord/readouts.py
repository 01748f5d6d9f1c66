"""What a chord study reads from the model, and where it steers."""

from defeater.backends.interface import Activations, Damage, LogProbs
from defeater.protocols.common import design
from defeater.study.chord import ChordStudy
from defeater.study.chord.schema import Timing
from defeater.study.language import Contrast
from defeater.study.steering import Steer

OUTCOME = Contrast()  # each item's high answer against its low one
ANSWERS = LogProbs()


def on_task(study: ChordStudy) -> Steer:
    return Steer(positions=study.unit.position, seeds=(0,), collateral="kl")


def on_reference(study: ChordStudy) -> Steer:
    return design.for_reference(on_task(study))


def damage(study: ChordStudy) -> Damage:
    return design.damage(on_reference(study), OUTCOME)


def signed_doses(study: ChordStudy) -> list[float]:
    return sorted(sign * dose for dose in study.steer.doses for sign in (-1, 1))


def place(site: str, timing: Timing = "after") -> str:
    """The name under which activations are stored."""
    return f"{site} {timing}"


def activations(study: ChordStudy, site: str, timing: Timing = "after") -> dict[str, Activations]:
    return {place(site, timing): Activations(site, study.unit.course[timing])}
