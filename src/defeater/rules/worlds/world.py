"""What a planted world is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from defeater.rules.verdict import Outcome

Truth = Literal["null", "true", "fault"]


@dataclass(frozen=True)
class World:
    """`trial` draws one study and gives, by rule name, its outcome, or the share of its many claims that count."""

    name: str
    family: str  # the table that it is shown in
    truth: Truth  # "fault": the harness is broken, whatever the claim
    description: str
    trial: Callable[[np.random.Generator], Mapping[str, Outcome | float]]
    trials: int = 1000  # at the default size; fewer where a trial is slow
