"""What the plain path and the fast path both offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from defeater.backends.interface import Activations, Arm
from defeater.backends.language.forest import Forest

# Given logits `[arm, item, copy or 1, vocabulary]`, which it may overwrite, and the step, returns the next tokens
# `[arm, item, copy]`, or None to end.
Chooser = Callable[[Tensor, int], Tensor | None]


class Outputs(NamedTuple):
    states: Tensor | None  # `[arm, read node, ...]`, from which the path's head gives logits
    activations: list[Tensor]  # by watched site: `[arm, chosen node, d]`


class Head(ABC):
    @abstractmethod
    def tiles(self, states: Tensor) -> Iterator[Tensor]:
        """The logits of consecutive parts of the vocabulary."""

    @abstractmethod
    def columns(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The logits of these tokens alone."""

    def log_total(self, logits: Tensor) -> Tensor:
        """`logsumexp` over the last axis, in float32 without a float32 copy of the logits."""
        return logits.amax(-1) - logits.log_softmax(-1, dtype=torch.float32).amax(-1)


class Prepared(Protocol):
    """Some items, with whatever their arms share. Each call takes arms of one shape."""

    def cost(self, arm: Arm) -> int:
        """The tokens that one such arm sends through the model."""

    def run(self, arms: Sequence[Arm]) -> Outputs: ...

    def sample(self, arms: Sequence[Arm], copies: int, steps: int, choose: Chooser) -> None: ...


class Path(Protocol):
    @property
    def head(self) -> Head: ...

    def prepare(
        self, forest: Forest, arms: Sequence[Arm], watched: Sequence[Activations] = (), sampling: bool = False
    ) -> Prepared: ...
