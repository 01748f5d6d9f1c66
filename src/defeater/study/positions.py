"""Where in an item an edit lands or an activation is read."""

from typing import Literal

from pydantic import StrictInt

from defeater.study.section import Index, Section, Text


class Span(Section):
    """The tokens that cover the last occurrence of a piece of the prompt: a fixed `text`, or the item's `column`."""

    text: Text | None = None
    column: Text | None = None
    part: Literal["all", "first", "last"] = "all"
    offset: StrictInt = 0  # in tokens: -1 with part "first" is the token before the span


class Region(Section):
    """A rectangle of an image model's grid, both ends included, at chosen denoising steps. None means all."""

    rows: tuple[Index, Index] | None = None
    columns: tuple[Index, Index] | None = None
    steps: tuple[Index, ...] | None = None


# "all" leaves out special tokens and the first position, whose activations are huge; "every" keeps them.
# Under a chat template, "content" is the item's own text and "template" the rest. Negative indices count from the end.
Positions = Literal["last", "all", "every", "content", "template"] | tuple[StrictInt, ...] | Span | Region


def surveyed(steered: Positions | None) -> Positions:
    """Where norms, densities and the load check are read: everywhere, but for a picture only at the steered steps."""
    return Region(steps=steered.steps) if isinstance(steered, Region) else "all"
