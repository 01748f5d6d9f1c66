"""Gate 1: the concept was targeted before any feature was seen. No statistic can make up for that."""

from defeater.rules.gates.checks import Case, Check, Gate
from defeater.rules.gates.evidence import Claim
from defeater.rules.verdict import Result


def translation(claim: Claim) -> Gate:
    faults = [*claim.gaps, *([] if claim.frozen_first else ["it was written after features had been looked at"])]
    case = Case("the dossier", Result.REFUTED if faults else Result.MET)
    note = f"The dossier falls short: {'; '.join(faults)}." if faults else "The dossier was complete and frozen first."
    check = Check("translation.dossier", "dossier", "never targeted", "complete, and frozen first", None, [case], note)
    return Gate("translation", [check])
