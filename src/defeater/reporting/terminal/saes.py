"""Trained SAEs in the terminal."""

from collections.abc import Sequence

from defeater.protocols.running.training import Trained
from defeater.reporting.terminal.parts import grid, say
from defeater.reporting.text import literal, number


def show_trained(family: Sequence[Trained]) -> None:
    figures = "unexplained", "active", "dead", "loss", "spliced", "with the mean"
    table = grid("folder", *figures, numeric=figures)
    for member in family:
        quality = member.quality
        losses = quality.loss, quality.spliced_loss, quality.mean_loss
        shares = number(quality.fvu), number(quality.l0), f"{quality.dead:.1%}"
        table.add_row(literal(member.folder.name), *shares, *map(number, losses))
    say(table, "")
    say(literal(f"Measured on positions that were not trained on. The SAEs are in {family[0].folder.parent}.", "dim"))
