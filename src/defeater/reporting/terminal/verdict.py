"""A verdict in the terminal."""

from importlib import import_module
from importlib.util import find_spec

from rich.text import Text

from defeater.reporting.terminal.parts import criteria_table, say
from defeater.reporting.text import literal
from defeater.rules.verdict import Outcome, Verdict

_OUTCOME_STYLES = {Outcome.PASS: "bold black on green", Outcome.FAIL: "bold white on red"}


def show_verdict(verdict: Verdict) -> None:
    """The outcome, then the body that the module of its kind draws (or else the criteria), then the caveats."""
    badge = f" {'EXPLORATORY ' * verdict.details.get('exploratory', False)}{verdict.outcome} "
    style = _OUTCOME_STYLES.get(verdict.outcome, "bold black on yellow")
    say(
        Text.assemble((badge, style), " ", literal(verdict.details.get("claim", ""), "bold")),
        literal(verdict.reason),
        "",
    )
    if find_spec(name := f"{__package__}.{verdict.details.get('kind')}"):
        import_module(name).show(verdict)
    elif verdict.criteria:
        say(criteria_table(verdict.criteria), "")
    say(*(literal(f"Note: {note}", "dim") for note in verdict.notes))
