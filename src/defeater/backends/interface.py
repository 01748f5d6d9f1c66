"""What a protocol may ask of a model.

A *site* is a module path, alone (its output) or followed by `:input` or `:update` (output minus input). It always
looks like `[position, d]` for one item and seed: tokens for text, and (step, row, column) flattened for pictures.
An edit at an `:update` site reads the update and writes to the output.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from defeater.study.item import Item
from defeater.study.model import Metric
from defeater.study.positions import Positions

if TYPE_CHECKING:
    from torch import Tensor

    from defeater.sae.dictionary import Dictionary


@dataclass(frozen=True, eq=False)
class Add:
    """Add a vector: `[d]`, `[item, d]` or `[item, position, d]`, counting only the chosen positions."""

    site: str
    positions: Positions
    vector: np.ndarray
    reply: bool = False  # go on editing each sampled token


@dataclass(frozen=True, eq=False)
class Latents:
    sae: "Dictionary"
    ids: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Clamp:
    """Move r coordinates to `values` and leave all else, the SAE's error term included.

    `h += strength * (values - read(h)) @ write`. An ablation clamps to zero. A patch clamps to a donor's values.
    """

    site: str
    positions: Positions
    read: Latents | np.ndarray | None  # SAE latents, rows `[r, d]` to project on, or None for the whole activation
    values: np.ndarray  # `[r]`, `[item, r]` or `[item, position, r]`
    write: np.ndarray | None = None  # `[r, d]`; None: the decoder rows, or the rows read. Other rows make a control
    strength: float = 1.0
    reply: bool = False


Edit = Add | Clamp


@dataclass(frozen=True, eq=False)
class Arm:
    """A named list of edits, applied in the order of the forward pass. No edits is the unsteered model."""

    name: str
    edits: tuple[Edit, ...] = ()


UNSTEERED = Arm("unsteered")


@dataclass(frozen=True)
class Score:
    """The metric's reading, `[arm, item, seed]`. All the readouts of one call share a forward pass."""

    metric: Metric


@dataclass(frozen=True)
class Damage:
    """A level `[arm, item, seed]` that rises with harm. Collateral is its rise over the unsteered arm.

    For text, "kl" is KL(unsteered || steered) of the next token, averaged over `positions` and the last position, and
    "loss" is the prompt's own mean cross-entropy. For pictures, "subject" is minus the scorer's reading of the item's
    own prompt, and "pixels" is the root-mean-square distance from the unsteered picture.
    """

    measure: Literal["kl", "loss", "subject", "pixels"]
    metric: Metric
    positions: Positions = "last"


@dataclass(frozen=True)
class Exhibit:
    """What the model made: continuations `[arm, item, seed]` of str, or pictures `[arm, item, seed, y, x, 3]` of uint8.

    Where the metric reads sampled output, this is the very output that it scored.
    """

    metric: Metric


@dataclass(frozen=True)
class LogProbs:
    """`[arm, item, seed, answer]`, each summed over its tokens. None: each item's own targets, then its contrasts."""

    answers: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Activations:
    """`[arm, item, seed, position, d]` after the arm's edits. Every item must have as many chosen positions."""

    site: str
    positions: Positions = "last"


Readout = Score | Damage | Exhibit | LogProbs | Activations


@dataclass(frozen=True)
class Trace:
    """The unsteered activations of one item and seed."""

    item: int
    seed: int
    activations: "list[Tensor]"  # by site: `[position, d]`, float32, on the model's device
    labels: Sequence[str]  # by position: the token's text, or the place in the grid


@dataclass(frozen=True)
class Proof:
    """How the fast path compared with the plain hooked forward pass on a few cells."""

    path: Literal["split", "plain"]  # the one used from here on
    difference: float
    tolerance: float
    note: str = ""  # why the fast path stood down


@dataclass(frozen=True)
class Resources:
    """What a back end is opened with, beyond its frozen declaration."""

    folders: Mapping[str, Path]  # verified local copies, by the `source` that names them
    device: str | None = None  # None: CUDA if there is one. "auto": spread the layers over all devices
    model: Any = None  # already loaded by the caller
    scorer: Callable[[list[str], list[str]], Sequence[float]] | None = None
    expected_cells: int = 0  # the size of the job, which says whether compiling repays


class Backend(Protocol):
    """No number depends on batch mates, order or batch size beyond `Proof.tolerance`, and no state outlives a call.

    Bad input raises `InputError`. A non-finite value anywhere on the way to a readout comes back as NaN in that cell.
    """

    dtype: str  # of the activations
    has_outliers: bool  # whether a few huge positions must be kept out of statistics

    def conditions(self) -> dict[str, Any]:
        """The device kind, library versions and arithmetic in force, for the record. No paths or user names."""

    def resolve(self, site: str) -> str:
        """The canonical name of a module path or of another library's hook name."""

    def width(self, site: str) -> int: ...

    def check(self, items: Sequence[Item], positions: Positions, readouts: Sequence[Readout], site: str) -> list[str]:
        """Refuse what could not be measured, naming the item. Returns warnings about likely slips."""

    def measure(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> list[np.ndarray]:
        """One array for each readout, starting `[arm, item, seed]`. Noise depends on the item and seed alone."""

    def prove(
        self, items: Sequence[Item], arms: Sequence[Arm], readouts: Sequence[Readout], seeds: Sequence[int] = (0,)
    ) -> Proof:
        """Measure a few of these cells both ways. If they disagree, stay on the plain path."""

    def trace(
        self, items: Sequence[Item], sites: Sequence[str], positions: Positions, seeds: Sequence[int] = (0,)
    ) -> Iterator[Trace]:
        """Stream activations in item order, running nothing past the last site."""

    def gradient(
        self, items: Sequence[Item], site: str, positions: Positions, metric: Metric, seeds: Sequence[int] = (0,)
    ) -> np.ndarray | None:
        """`[d]`: the mean gradient of the score for a vector added at the positions, or None if it has none."""
