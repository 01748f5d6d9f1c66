"""The body of an audit's verdict in the terminal."""

from defeater.reporting.terminal.parts import criteria_table, grid, say, span
from defeater.reporting.text import literal, number
from defeater.rules.verdict import Outcome, Verdict

_STYLES = {Outcome.PASS: "green", Outcome.FAIL: "red"}
_ORDER = Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL, Outcome.INVALID, Outcome.NOT_RUN


def show(verdict: Verdict) -> None:
    if "labels" not in verdict.details:
        say(criteria_table(verdict.criteria), "")
        return
    numeric = "latent", "effect", "collateral", "controls as good"
    table = grid(
        "latent", "label", "outcome", "effect", "bounds", "collateral", "controls as good", "on", numeric=numeric
    )
    for row in sorted(verdict.details["labels"], key=lambda row: (_ORDER.index(row["outcome"]), -(row["effect"] or 0))):
        deciding = row["failed"] or [finding["id"] for finding in row["criteria"] if finding["result"] == "open"]
        table.add_row(
            str(row["latent"]),
            literal(row["label"]),
            literal(row["outcome"], _STYLES.get(row["outcome"], "yellow")),
            number(row["effect"]),
            span(row["lower"], row["upper"]),
            number(row["collateral"]),
            f"{row['rivals']} of {row['controls']}" if row["controls"] and row["rivals"] is not None else "",
            " ".join(deciding),
        )
    say(
        table,
        "",
        literal("S1 magnitude, S2 specificity, S3 direction, S4 preservation; V1 to V3 test the harness.", "dim"),
    )
