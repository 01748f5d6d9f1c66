"""The Triton kernels against the layers that they replace. With TRITON_INTERPRET=1 they also run without a GPU."""

import os

import pytest
import tiny_pipelines as tiny
import torch

pytest.importorskip("triton")
if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
    pytest.skip("Triton needs a GPU", allow_module_level=True)

from defeater.backends.diffusion import kernels
from defeater.backends.diffusion.fusion import FusedDecoder, fused_layers
from defeater.backends.diffusion.prefix import replacing
from defeater.backends.runtime.devices import choose_device, tensor_float32

DEVICE = choose_device(None)


@pytest.fixture(autouse=True)
def exact_arithmetic():
    torch.manual_seed(0)
    with tensor_float32(False, False), torch.no_grad():
        yield


def unusual(module):
    """Fresh norms scale by 1 and shift by 0, which would hide a mix-up between them."""
    for parameter in module.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return module.to(DEVICE)


@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (1, 72, 19, 23)])
def test_group_norm_survives_a_mean_that_dwarfs_the_spread(shape):
    norm, x = unusual(torch.nn.GroupNorm(4, shape[1])), 1e4 + torch.randn(shape, device=DEVICE)

    ours = kernels.normalise(kernels.measure(x), norm, silu=False)

    # Float32 resolves 1e-3 at that mean. Squares about zero would be wrong in the first digit.
    torch.testing.assert_close(ours.double(), norm.double()(x.double()), atol=3e-3, rtol=0)


def test_the_fused_decoder_is_the_stock_decoder():
    vae = unusual(tiny.sdxl(vae=tiny.VAE | {"block_out_channels": (8, 16, 16)}).vae)
    latents = torch.randn(2, 4, 3, 5, device=DEVICE)
    expected = vae.decode(latents).sample

    torch.testing.assert_close(FusedDecoder(vae)(latents), expected, atol=1e-4, rtol=0)


def test_an_infinity_spoils_its_own_picture_only():
    latents = torch.randn(2, 4, 3, 3, device=DEVICE)
    latents[0, 0, 0, 0] = torch.inf

    pictures = FusedDecoder(tiny.sdxl().vae.to(DEVICE))(latents)

    assert pictures[0].isnan().all()
    assert pictures[1].isfinite().all()


def test_fused_layers_leave_the_unet_as_it_was():
    unet = unusual(tiny.stable_diffusion().unet)
    given = torch.randn(1, 4, 6, 6, device=DEVICE), 500, torch.randn(1, 5, 16, device=DEVICE)

    with replacing(fused_layers(unet)):
        ours = unet(*given).sample

    torch.testing.assert_close(ours, unet(*given).sample, atol=1e-4, rtol=0)
