"""Replace the layers of a frozen network with faster equivalents for its device."""

import logging
from functools import cache
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from torch import Tensor

from metacloak.diffusion.winograd import prefers_winograd, replace_convolutions

_logger = logging.getLogger(__name__)


class _WideHeadProcessor:
    """A VAE's attention. Fused kernels have no fast backward pass for its one head of 512."""

    def __call__(
        self, attention: Any, features: Tensor, temb: Tensor | None = None, **options: Any
    ) -> Tensor:
        processor = AttnProcessor() if features.requires_grad else AttnProcessor2_0()
        output: Tensor = processor(attention, features, temb=temb, **options)
        return output


def accelerate_network(network: Any, device: torch.device) -> None:
    """Modify the diffusers VAE or UNet `network` on `device`, whose weights are never trained.

    Its results change only by rounding, and a LoRA can still be added to its attention layers.
    """
    if prefers_winograd(device, network.dtype):
        replace_convolutions(network)
    is_2d = all(weight.ndim <= 4 for weight in network.parameters())
    if device.type != "cuda" or network.dtype == torch.float32 or not is_2d:
        return
    for module in network.modules():
        if isinstance(module, Attention) and module.heads == 1:
            module.upcast_softmax = False  # the kernel accumulates in float32 anyway
            module.set_processor(_WideHeadProcessor())
    if supports_fused_layers(device):
        from metacloak.diffusion.fused_layers import replace_layers

        replace_layers(network)


@cache
def supports_fused_layers(device: torch.device) -> bool:
    """Return whether Triton gives correct results on the CUDA `device`. It needs a C compiler."""
    try:
        from metacloak.diffusion.group_norm_kernel import verify_kernel

        verify_kernel(device)
    except Exception as error:  # Triton, the C compiler and the driver each have their own types
        _logger.warning("Steps use PyTorch's slower kernels, because Triton failed: %r", error)
        return False
    return True
