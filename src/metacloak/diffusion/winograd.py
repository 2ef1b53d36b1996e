"""Winograd F(4 x 4, 3 x 3) convolution for frozen float32 layers on a CPU.

It needs a quarter of the multiplications of direct convolution (Lavin and Gray, 2016), and its
backward pass does not keep the layer's input.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_CHANNEL_COUNT = 128
"""With fewer channels, the transforms cost more than the multiplications that they save."""
MIN_TILE_COUNT = 64
"""With fewer 4 x 4 tiles in an image, transforming the weights costs more than is saved."""
_TILES_PER_CHUNK = 1024


def _make_2d_transform(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


# The interpolation points are 0, ±1, ±2 and infinity.
_INPUT_TRANSFORM = _make_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_WEIGHT_TRANSFORM = _make_2d_transform(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = _make_2d_transform(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


class WinogradConv2d(nn.Module):
    """Computes what a 3 x 3 convolution with stride 1 and padding 1 does.

    It convolves directly if the image is small, or if the weight needs a gradient.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, batch: Tensor) -> Tensor:
        if self.weight.requires_grad or batch.shape[2] * batch.shape[3] < 16 * MIN_TILE_COUNT:
            return F.conv2d(batch, self.weight, self.bias, padding=1)
        output: Tensor = _WinogradFunction.apply(batch, self.weight, self.bias)
        return output


def prefers_winograd(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether it suits `device` and `dtype`: cuDNN has its own, and 16 bits are too few."""
    return device.type == "cpu" and dtype == torch.float32


def replace_convolutions(network: nn.Module) -> None:
    """Replace each convolution in the frozen `network` that `WinogradConv2d` makes faster."""
    for name, module in list(network.named_modules()):
        if (
            isinstance(module, nn.Conv2d)
            and (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
            and min(module.weight.shape[:2]) >= MIN_CHANNEL_COUNT
        ):
            network.set_submodule(name, WinogradConv2d(module))


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _convolve(batch, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _convolve(gradient, context.weight.transpose(0, 1).flip(2, 3), None), None, None


def _convolve(batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Process a few rows of tiles at a time, so that the intermediate tensors stay in the cache."""
    batch_size, input_channels, height, width = batch.shape
    output_channels = len(weight)
    row_count, column_count = math.ceil(height / 4), math.ceil(width / 4)
    kernels = _WEIGHT_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    kernels = kernels.view(36, input_channels, output_channels)
    output = batch.new_empty(batch_size, row_count, 4, column_count, 4, output_channels)
    rows_per_chunk = math.ceil(_TILES_PER_CHUNK / column_count)
    for image, image_output in zip(batch.permute(0, 2, 3, 1), output, strict=True):
        for first_row in range(0, row_count, rows_per_chunk):
            chunk_output = image_output[first_row : first_row + rows_per_chunk]
            top, bottom = 4 * first_row - 1, 4 * (first_row + len(chunk_output)) + 1
            padding = 0, 0, 1, 4 * column_count + 1 - width, max(-top, 0), max(bottom - height, 0)
            band = F.pad(image[max(top, 0) : bottom], padding)
            tiles = band.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2).reshape(36, -1)
            products = (_INPUT_TRANSFORM @ tiles).view(36, -1, input_channels) @ kernels
            if bias is not None:
                products[7] += bias  # every output pixel has a coefficient of 1 at this index
            pixels = _OUTPUT_TRANSFORM @ products.flatten(1)
            chunk_output.copy_(
                pixels.view(4, 4, -1, column_count, output_channels).permute(2, 0, 3, 1, 4)
            )
    output = output.view(batch_size, 4 * row_count, 4 * column_count, output_channels)
    return output[:, :height, :width].permute(0, 3, 1, 2)
