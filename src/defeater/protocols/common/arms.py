"""The one way that a steering arm is built, be it the feature, a control or the planted fake."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from defeater.backends.interface import Add, Arm, Clamp, Latents
from defeater.study.steering import Steer

if TYPE_CHECKING:
    from defeater.sae.dictionary import Dictionary


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@dataclass(frozen=True)
class Unit:
    """The feature under test: one or several latents, or a vector."""

    site: str  # where the SAE reads
    norm: float  # the median activation norm, in which doses are counted
    rows: np.ndarray  # [r, d]: decoder directions, or the vector
    weights: np.ndarray  # [r]
    sae: "Dictionary | None" = None
    latents: tuple[int, ...] = ()
    output_scale: float = 1.0

    def direction(self, rows: np.ndarray) -> np.ndarray:
        return unit_length(self.weights @ unit_length(rows))

    def arm(self, name: str, steer: Steer, dose: float, along: np.ndarray | None = None, strength: float = 1.0) -> Arm:
        """The edit at `dose`, written `along` other rows for a control, and times `strength` for reverse or zero.

        A control of a clamp or an ablation still reads the feature, so its edit is as large and lands in the same
        places. Ablating a control's own latent would do nothing wherever that latent is silent.
        """
        assert steer.positions is not None
        rows, reply = self.rows if along is None else along, bool(steer.reply)
        if steer.edit == "add":
            vector = np.float32(strength * dose * self.norm) * self.direction(rows)
            return Arm(name, (Add(self.site, steer.positions, vector, reply),))

        lengths = np.linalg.norm(self.rows, axis=1)
        if steer.edit == "ablate":
            values, strength = np.zeros_like(lengths), strength * dose
        else:  # to the values at which the latents together write `dose` times the norm
            values = dose * self.norm * self.weights / np.linalg.norm(self.weights @ unit_length(self.rows))
            values = values / (lengths * self.output_scale)
        read = Latents(self.sae, self.latents) if self.sae else self.rows
        write = unit_length(rows) * lengths[:, None]
        return Arm(name, (Clamp(self.site, steer.positions, read, values, write, strength, reply),))


def planted_rows(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return unit_length(np.random.default_rng(seed).standard_normal(shape))


def activation_like(sample: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`[count, 1, d]`: a raw vector's controls. They have the activations' covariance, which is harder to beat."""
    mixtures = np.random.default_rng(seed).standard_normal((count, 1, len(sample)))
    return unit_length(mixtures @ (sample - sample.mean(axis=0)))
