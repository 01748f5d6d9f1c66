"""The one type into which every SAE is read."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from defeater.errors import InputError

Activation = Literal["relu", "topk", "groupmax", "jumprelu", "batchtopk", "gated"]
Normalization = Literal["none", "layer_norm", "constant_norm_rescale"]

_TENSORS = ("encoder", "encoder_bias", "directions", "decoder_bias", "threshold", "gate_scale", "gate_shift")


@dataclass(frozen=True)
class Conventions:
    """Everything but the weights that decides what an SAE computes. None: the files do not say."""

    format: str
    activation: Activation
    k: int | None = None
    subtracts_bias: bool = True  # whether the decoder's bias comes off the input before encoding
    normalization: Normalization = "none"
    site: str | None = None  # a module path or another library's hook name
    view: Literal["output", "update"] | None = None
    centred: bool = False  # trained on activations less each position's mean over coordinates
    start_token: bool | None = None
    context: int | None = None
    model: str | None = None
    notes: tuple[str, ...] = ()  # what was assumed, where the files were silent


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A sparse autoencoder, in float32 whatever the precision of its file or of its input."""

    encoder: Tensor = field(repr=False)  # [width, d]
    encoder_bias: Tensor = field(repr=False)
    directions: Tensor = field(repr=False)  # [width, d]: what one unit of each latent adds to the reconstruction
    decoder_bias: Tensor = field(repr=False)
    conventions: Conventions
    threshold: Tensor | None = field(default=None, repr=False)  # jumprelu
    gate_scale: Tensor | None = field(default=None, repr=False)  # gated: magnitude = scale * gate + shift
    gate_shift: Tensor | None = field(default=None, repr=False)
    centres: bool = False  # whether it removes each position's mean itself; see `for_model`
    _copies: dict[torch.device, "Dictionary"] = field(default_factory=dict, init=False, repr=False)

    @property
    def d_in(self) -> int:
        return self.directions.shape[1]

    @property
    def width(self) -> int:
        return self.directions.shape[0]

    @property
    def couples_positions(self) -> bool:
        """Whether latents compete along the second-to-last axis, which must then hold exactly one item, unpadded."""
        return self.conventions.activation == "batchtopk"

    @property
    def rows_at_once(self) -> int:
        """How many rows to encode in one call, for latents and sums to take about 16 MB."""
        return max(64, 2**22 // (self.width + 8 * self.d_in))

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in _TENSORS if (tensor := getattr(self, name)) is not None}

    def for_model(self) -> "Dictionary":
        """The same SAE for activations as a Hugging Face model gives them: it centres them if it was trained so."""
        return replace(self, centres=self.conventions.centred)

    def to(self, device: str | torch.device) -> "Dictionary":
        target = torch.empty(0, device=device).device
        if target == self.directions.device:
            return self
        if target not in self._copies:
            moved: dict = {name: tensor.to(target) for name, tensor in self.tensors().items()}
            self._copies[target] = replace(self, **moved)
        return self._copies[target]

    def encode(self, x: Tensor) -> Tensor:
        """`[..., d_in]` to `[..., width]`, on the device of `x`. A row that is not finite gives NaN."""
        _check_last_axis(x, self.d_in, "coordinates")
        sae, x = self.to(x.device), self._normalize(x.float())
        if self.conventions.subtracts_bias:
            x = x - sae.decoder_bias
        latents = sae._activate(torch.nn.functional.linear(x, sae.encoder, sae.encoder_bias))
        # A threshold or a top-k would turn NaN into a plausible zero.
        return latents.masked_fill(~x.isfinite().all(-1, keepdim=True), torch.nan)

    def decode(self, z: Tensor, like: Tensor | None = None) -> Tensor:
        """`[..., width]` to `[..., d_in]`. An SAE that normalises each row needs that input again, as `like`."""
        _check_last_axis(z, self.width, "latents")
        sae = self.to(z.device)
        rebuilt = z.float() @ sae.directions + sae.decoder_bias
        if self.conventions.normalization == "none" and not self.centres:
            return rebuilt
        if like is None:
            raise InputError("this SAE normalises each row, so decoding needs the input", "Call decode(z, like=x).")
        rebuilt = rebuilt * self.output_scale(like)
        return rebuilt + like.float().mean(-1, keepdim=True) if self._removes_mean else rebuilt

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), like=x)

    def output_scale(self, x: Tensor) -> Tensor | float:
        """`[..., 1]`: the factor that takes the decoder's output back to the units of `x`."""
        if self.conventions.normalization == "none":
            return 1.0
        x = self._centre(x.float())
        if self.conventions.normalization == "layer_norm":
            return x.std(-1, keepdim=True)
        norms = x.norm(dim=-1, keepdim=True)
        return torch.where(norms > 0, norms / self.d_in**0.5, 1.0)

    @property
    def _removes_mean(self) -> bool:
        return self.centres or self.conventions.normalization == "layer_norm"

    def _centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._removes_mean else x

    def _normalize(self, x: Tensor) -> Tensor:
        if self.conventions.normalization == "none":
            return self._centre(x)
        epsilon = 1e-5 if self.conventions.normalization == "layer_norm" else 0.0
        return self._centre(x) / (self.output_scale(x) + epsilon)

    def _activate(self, pre: Tensor) -> Tensor:
        k = self.conventions.k or 0
        match self.conventions.activation:
            case "relu":
                return pre.relu()
            case "jumprelu":
                assert self.threshold is not None
                return torch.where(pre > self.threshold.clamp(min=0), pre, 0.0)
            case "gated":
                assert self.gate_scale is not None and self.gate_shift is not None
                return torch.where(pre > 0, (pre * self.gate_scale + self.gate_shift).relu(), 0.0)
            case "topk":
                return _keep_largest(pre, k)
            case "groupmax":
                return _keep_largest(pre.unflatten(-1, (k, -1)), 1).flatten(-2)
            case "batchtopk":
                item = torch.atleast_2d(pre)
                return _keep_largest(item.flatten(-2), k * item.shape[-2]).view_as(pre)


def _keep_largest(values: Tensor, count: int) -> Tensor:
    kept, where = values.topk(count, sorted=False)
    return torch.zeros_like(values).scatter(-1, where, kept.relu())


def _check_last_axis(x: Tensor, size: int, what: str) -> None:
    if x.shape[-1:] != (size,):
        raise InputError(
            f"this SAE takes {size} {what} on the last axis, but the input has shape {tuple(x.shape)}",
            "Use an SAE that was trained at this site of this model.",
        )
