"""A pilot's findings in the terminal."""

from typing import Any

from defeater.reporting.terminal.parts import grid, say, span
from defeater.reporting.text import literal, number


def show(pilot: dict[str, Any]) -> None:
    say(literal(f"Pilot: {pilot['claim']}", "bold"), "")
    doses = grid("dose", "effect", "bounds", "collateral", "upper bound", "", numeric=("dose", "effect", "collateral"))
    for row in pilot["doses"]:
        effect, harm = row["effect"], row["collateral"]
        standing = "chosen" if row["dose"] == pilot["dose"] else "" if row["admissible"] else "too much collateral"
        bounds = span(effect["lower"], effect["upper"])
        doses.add_row(
            *map(number, (row["dose"], effect["mean"])), bounds, *map(number, (harm["mean"], harm["upper"])), standing
        )
    if doses.rows:
        say(doses, "")
    if pilot["halt"]:
        say(literal(f"The run would stop before its held-out items. {pilot['halt']}"))
        return

    sizes = grid("", "criterion", "margin", "units", "power", "for 90%", numeric=("margin", "units", "power"))
    for row in pilot["criteria"]:
        seeds = f", {row['seeds_needed']} seeds" if (row["seeds_needed"] or 0) > 1 else ""
        needed = f"{row['units_needed']} units{seeds}" if row["units_needed"] else "out of reach"
        sizes.add_row(row["id"], row["name"], number(row["margin"]), str(row["units"]), f"{row['power']:.0%}", needed)
    say(sizes, "", *map(literal, _advice(pilot)))


def _advice(pilot: dict[str, Any]) -> list[str]:
    origin = (
        "as declared" if pilot["effect_declared"] else "the calibration effect, which flatters; set it with --effect"
    )
    size = "No number of items would make a pass likely. Change the dose or the claim."
    if pilot["items_needed"]:
        size = f"It needs {pilot['items_needed']} independent test items"
        size += f", {pilot['reference_items_needed']} reference items" * bool(pilot["reference_items_needed"])
        size += f" and {pilot['seeds_needed']} seed{'s' * (pilot['seeds_needed'] > 1)}."
    doubt = " So S2 is in doubt, whatever the size." * bool(pilot["controls_as_good"])
    seconds = pilot["seconds"]
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    memory = ", ".join(f"{size / 2**30:.1f} GiB ({device})" for device, size in pilot["peak_bytes"].items())
    return [
        f"Power on the strict bounds is {pilot['power']:.0%} at an effect of {number(pilot['effect'])} ({origin}).",
        size,
        f"{pilot['controls_as_good']} of {pilot['controls_tried']} controls did as well as the feature.{doubt}",
        f"The run takes about {duration} for {pilot['cells']:,} cells if it does not stop early, and {memory}.",
    ]
