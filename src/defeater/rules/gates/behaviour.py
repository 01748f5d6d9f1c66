"""Before any SAE is opened: does the model do the task, also where a rival points the other way?"""

from defeater.rules.bounds import Bound
from defeater.rules.gates.checks import Check, compare
from defeater.rules.gates.evidence import Behaviour
from defeater.rules.gates.statistics import share
from defeater.rules.verdict import Result
from defeater.study.gates import Thresholds


def accuracy(behaviour: Behaviour | None, thresholds: Thresholds) -> Check:
    bounds: dict[str, Bound] = {}
    if behaviour:
        for rival, opposed in behaviour.opposed.items():
            for relation, among in (("agreeing with", ~opposed), ("opposed to", opposed)):
                bounds[f"accuracy on items {relation} {rival}"] = share(behaviour.margin > 0, among, behaviour.groups)
    return compare("behaviour", "the model does the task", "never targeted", ">=", thresholds.accuracy, bounds)


def does_task(behaviour: Behaviour, thresholds: Thresholds) -> bool:
    return accuracy(behaviour, thresholds).result is Result.MET
