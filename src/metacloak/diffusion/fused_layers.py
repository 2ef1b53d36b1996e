"""Replacements for diffusers' layers in frozen half-precision networks on CUDA. Needs Triton."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from metacloak.diffusion.group_norm_kernel import apply_group_norm


class FusedGroupNorm(nn.GroupNorm):
    """Computes what `norm` does, in channels-last layout. Not trainable."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__(norm.num_groups, norm.num_channels, norm.eps, device="meta")
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, input: Tensor) -> Tensor:
        planes = input if input.ndim == 4 else input[..., None]
        return apply_group_norm(planes, self).view(input.shape)


class FusedResnetBlock(nn.Module):
    """Computes what `block` does, with each shift, normalization and SiLU in one kernel."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.conv1 = block.norm1, block.conv1
        self.norm2, self.conv2 = block.norm2, block.conv2
        self.time_emb_proj, self.conv_shortcut = block.time_emb_proj, block.conv_shortcut

    def forward(self, features: Tensor, temb: Tensor | None = None) -> Tensor:
        """Return the block's output for `features` and the time embedding `temb`."""
        shift = self.conv1.bias
        if self.time_emb_proj is not None:
            assert temb is not None
            shift = shift + self.time_emb_proj(F.silu(temb))
        hidden = apply_group_norm(features, self.norm1, silu=True)
        hidden = F.conv2d(hidden, self.conv1.weight, padding=1)
        hidden = self.conv2(apply_group_norm(hidden, self.norm2, shift, silu=True))
        shortcut: Tensor = features if self.conv_shortcut is None else self.conv_shortcut(features)
        output: Tensor = hidden + shortcut
        return output


def replace_layers(network: nn.Module) -> None:
    """Convert the frozen `network` to channels-last layout and to the fused layers."""
    network.to(memory_format=torch.channels_last)
    for name, module in list(network.named_modules()):
        if isinstance(module, ResnetBlock2D) and _is_default_block(module):
            network.set_submodule(name, FusedResnetBlock(module))
        elif isinstance(module, nn.GroupNorm) and module.affine:
            network.set_submodule(name, FusedGroupNorm(module))


def _is_default_block(block: Any) -> bool:
    """Return whether `block` has the options of Stable Diffusion's networks."""
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and block.time_embedding_norm in ("default", "group")
        and block.output_scale_factor == 1
        and not (block.up or block.down or block.skip_time_act)
    )
