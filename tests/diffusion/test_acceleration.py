"""The CUDA layers, as far as a CPU can check them. `tests/test_gpu.py` runs them on a GPU."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DConditionModel

from metacloak import mini
from metacloak.diffusion import acceleration

pytest.importorskip("triton")


def make_network(kind):
    """Return the miniature's UNet, or its VAE with random weights and an attention layer."""
    if kind == "unet":
        return UNet2DConditionModel.from_pretrained(mini.MODEL / kind).requires_grad_(False)
    torch.manual_seed(0)
    config = AutoencoderKL.load_config(mini.MODEL / kind) | {"mid_block_add_attention": True}
    return AutoencoderKL.from_config(config).requires_grad_(False).eval()


def apply_native_group_norm(features, norm, shift=None, *, silu=False):
    shifted = features if shift is None else features + shift[..., None, None]
    output = F.group_norm(shifted, norm.num_groups, norm.weight, norm.bias, norm.eps)
    return (F.silu(output) if silu else output).contiguous(memory_format=torch.channels_last)


def test_group_norm_kernel_matches_torch_in_triton_interpreter():
    """The interpreter must be selected before Triton is imported."""
    code = "from metacloak.diffusion.group_norm_kernel import verify_kernel; verify_kernel('cpu')"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("kind", ["vae", "unet"])
def test_cuda_layers_compute_the_same_function(monkeypatch, kind):
    monkeypatch.setattr(acceleration, "supports_fused_layers", lambda _: True)
    monkeypatch.setattr(
        "metacloak.diffusion.fused_layers.apply_group_norm", apply_native_group_norm
    )
    native = make_network(kind).half()
    fused = copy.deepcopy(native)
    acceleration.accelerate_network(fused, torch.device("cuda"))
    class_names = {type(module).__name__ for module in fused.modules()}
    assert "FusedResnetBlock" in class_names and not class_names & {"ResnetBlock2D", "GroupNorm"}

    def compute_outputs(network):
        generator = torch.Generator().manual_seed(0)
        shape = (2, 3, 32, 48) if kind == "vae" else (2, network.config.in_channels, 4, 6)
        batch = torch.randn(shape, generator=generator, requires_grad=True)
        if kind == "vae":
            output = network(batch).sample
        else:
            text = torch.randn(2, 5, network.config.cross_attention_dim, generator=generator)
            output = network(batch, torch.tensor([9, 900]), text).sample
        return output, torch.autograd.grad(output.square().sum(), batch)[0]

    actual, expected = compute_outputs(fused.float()), compute_outputs(native.float())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
