"""Arms whose edits differ by item."""

from collections.abc import Sequence
from dataclasses import replace

from defeater.backends.interface import Add, Arm, Edit


def for_items(arms: Sequence[Arm], chosen: slice | list[int]) -> list[Arm]:
    """The same arms, for measuring only the `chosen` items."""

    def narrow(edit: Edit) -> Edit:
        if isinstance(edit, Add):
            return replace(edit, vector=edit.vector[chosen]) if edit.vector.ndim > 1 else edit
        return replace(edit, values=edit.values[chosen]) if edit.values.ndim > 1 else edit

    return [Arm(arm.name, tuple(map(narrow, arm.edits))) for arm in arms]
