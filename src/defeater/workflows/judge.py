"""A steering rule, applied to measurements that were made elsewhere."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from defeater.errors import InputError, blaming
from defeater.protocols.steering.table import read_effects
from defeater.rules import steering
from defeater.rules.verdict import Verdict
from defeater.study.load import validated
from defeater.study.rule import Rule

_CAVEAT = "This verdict was not preregistered: nothing shows that the rule was fixed before the measurements were seen."


def judge(table: str | Path, **settings: Any) -> Verdict:
    """`settings` are keys of a study's `[rule]`. They override any that the table carries, as an export does."""
    effects, carried = read_effects(Path(table))
    settings = carried | {key: value for key, value in settings.items() if value is not None}
    for key in "min_effect", "max_collateral":
        if key not in settings:
            cause = f"no {key} is given, and its scale depends on the score"
            raise InputError(cause, f"Pass --{key.replace('_', '-')}, or add a {key} column.", table)
    rule = validated(Rule, settings)
    with blaming(table):
        verdict = steering.judge(effects, rule)
    details = verdict.details | {"preregistered": False, "thresholds": rule.resolved().model_dump(exclude={"name"})}
    return replace(verdict, notes=[_CAVEAT, *verdict.notes], details=details)
