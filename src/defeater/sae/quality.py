"""How well a dictionary reconstructs."""

import math
from collections.abc import Callable

from torch import Tensor

from defeater.errors import InputError
from defeater.sae import outliers
from defeater.sae.dictionary import Dictionary
from defeater.study.section import Section


class Quality(Section):
    """Measured on ordinary positions that were not trained on. Losses are in nats a token, for text only."""

    fvu: float
    l0: float  # mean number of active latents
    dead: float  # share of latents that never fired in the last tenth of training
    positions: int
    loss: float | None = None
    spliced_loss: float | None = None  # with the reconstruction in place of the activation
    mean_loss: float | None = None  # with the mean activation in its place: what knowing nothing costs


class Unexplained:
    """The fraction of variance unexplained, as one ratio of sums, however the rows are cut into calls."""

    def __init__(self) -> None:
        self.rows = 0
        self._error = 0.0
        self._spread = 0.0
        self._mean: Tensor | float = 0.0

    def add(self, x: Tensor, rebuilt: Tensor) -> None:
        x, rebuilt = x.reshape(-1, x.shape[-1]).double(), rebuilt.reshape(-1, x.shape[-1]).double()
        if not len(x):
            return
        # Chan's update, which survives a mean far larger than the spread.
        mean, rows = x.mean(0), self.rows + len(x)
        shift = mean - self._mean
        self._spread += float((x - mean).square().sum() + shift.square().sum() * self.rows * len(x) / rows)
        self._error += float((x - rebuilt).square().sum())
        self._mean, self.rows = self._mean + shift * len(x) / rows, rows

    @property
    def value(self) -> float:
        """NaN when there is no variance to explain."""
        return self._error / self._spread if self._spread > 0 else math.nan


class Assessor:
    """Judges one site's trained SAEs on activations that were kept back.

    `loss(site, change)` is the model's loss with the site's activations changed, where it has one.
    """

    def __init__(self, site: str, activations: Tensor, has_outliers: bool, loss: Callable[..., float] | None) -> None:
        self._site, self._loss = site, loss
        self._median = outliers.median_norm(activations) if has_outliers else math.inf
        self._activations = activations[outliers.ordinary(activations, self._median)]
        self._baselines: dict[str, float] = {}

    def assess(self, sae: Dictionary, dead: float) -> Quality:
        unexplained, active = Unexplained(), 0
        for x in self._activations.split(sae.rows_at_once):
            z = sae.encode(x)
            unexplained.add(x, sae.decode(z))
            active += int(z.count_nonzero())
        figures = {"fvu": unexplained.value, "l0": active / max(1, unexplained.rows), **self._losses(sae)}
        if not all(map(math.isfinite, figures.values())):
            raise InputError(
                f"the SAE at {self._site} gives figures that are not finite: {figures}",
                "Lower `learning_rate`, run the model in float32, or give more varied text.",
            )
        return Quality(dead=dead, positions=unexplained.rows, **figures)

    def _losses(self, sae: Dictionary) -> dict[str, float]:
        if self._loss is None:
            return {}
        mean = self._activations.mean(0)
        self._baselines = self._baselines or {"loss": self._loss(), "mean_loss": self._spliced(lambda _: mean)}
        return self._baselines | {"spliced_loss": self._spliced(sae.reconstruct)}

    def _spliced(self, rebuild: Callable[[Tensor], Tensor]) -> float:
        assert self._loss is not None
        return self._loss(self._site, lambda x: rebuild(x).where(outliers.ordinary(x, self._median)[..., None], x))
