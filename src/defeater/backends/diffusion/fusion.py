"""The same layers in the same precision, with fewer passes over GPU memory. Needs Triton."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from defeater.backends.diffusion import kernels
from defeater.backends.diffusion.kernels import Measured
from defeater.backends.runtime.gating import gated


def fused_layers(unet: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Faster `forward`s for some of the UNet's leaves. Each module keeps its meaning, so any can still be a site."""

    def group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
        if x.ndim != 4:
            return nn.GroupNorm.forward(norm, x)
        return kernels.normalise(kernels.measure(x), norm, silu=False)

    def gated_gelu(layer: Any, x: Tensor) -> Tensor:
        value, gate = layer.proj(x).chunk(2, -1)
        return gated(gate, value, "gelu")

    faster: dict[type, Callable[..., Tensor]] = {nn.GroupNorm: group_norm, GEGLU: gated_gelu}
    return {module: partial(faster[type(module)], module) for module in unet.modules() if type(module) in faster}


def fold_upsampling(weight: Tensor) -> Tensor:
    """Doubling by repetition and then a 3 x 3 convolution, as four 2 x 2 convolutions of the small map: 4/9 the work.

    An output pixel sees only 2 x 2 distinct inputs, and the parity of its row and column says which taps coincide.
    """
    taps = weight.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], dtype=torch.float64)
    folded = torch.einsum("ayu,bxv,oiuv->aboiyx", taps, taps, weight.double())
    return folded.flatten(0, 2).to(weight.dtype).contiguous(memory_format=torch.channels_last)


class FusedDecoder:
    """`AutoencoderKL.decode`, with biases, residual sums, norms and SiLUs merged into two passes a convolution."""

    def __init__(self, vae: Any) -> None:
        self._vae = vae.to(memory_format=torch.channels_last)
        self._folded = [
            fold_upsampling(block.upsamplers[0].conv.weight.detach()) if block.upsamplers else None
            for block in vae.decoder.up_blocks
        ]
        # Tensor cores want a multiple of eight channels.
        last = vae.decoder.conv_out.weight.detach()
        self._last = pad(last, (0, 0, 0, 0, 0, 0, 0, -len(last) % 8)).contiguous(memory_format=torch.channels_last)

    @staticmethod
    def fits(vae: Any) -> bool:
        return (
            type(vae).__name__ == "AutoencoderKL"
            and set(vae.config.up_block_types) == {"UpDecoderBlock2D"}
            and vae.config.act_fn in ("silu", "swish")
        )

    def __call__(self, latents: Tensor) -> Tensor:
        decoder, middle = self._vae.decoder, self._vae.decoder.mid_block
        if self._vae.post_quant_conv is not None:
            latents = self._vae.post_quant_conv(latents)
        x = self._resnet(middle.resnets[0], kernels.measure(decoder.conv_in(latents)))
        if middle.attentions[0] is not None:
            x = kernels.measure(middle.attentions[0](x.values))
        x = self._resnet(middle.resnets[1], x)
        for block, folded in zip(decoder.up_blocks, self._folded, strict=True):
            for resnet in block.resnets:
                x = self._resnet(resnet, x)
            if folded is not None:
                x = kernels.interleave(conv2d(x.values, folded, padding=1), block.upsamplers[0].conv.bias)
        pixels = conv2d(kernels.normalise(x, decoder.conv_norm_out, silu=True), self._last, padding=1)
        return pixels[:, : decoder.conv_out.out_channels] + decoder.conv_out.bias[:, None, None]

    @staticmethod
    def _resnet(block: Any, x: Measured) -> Measured:
        h = conv2d(kernels.normalise(x, block.norm1, silu=True), block.conv1.weight, padding=1)
        h = kernels.normalise(kernels.measure(h, block.conv1.bias), block.norm2, silu=True)
        h = conv2d(h, block.conv2.weight, padding=1)
        if (shortcut := block.conv_shortcut) is None:
            return kernels.add(h, block.conv2.bias, x.values)
        return kernels.add(h, block.conv2.bias + shortcut.bias, conv2d(x.values, shortcut.weight))
