"""Run a network over an image of any size, in bounded memory."""

from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def apply_in_tiles(
    network: Callable[[Tensor], Tensor],
    image: Tensor,
    tile_size: int,
    size_multiple: int,
    scale: int = 1,
) -> Tensor:
    """Return the output of `network`. Each tile is blended over those above it and to its left.

    Args:
        network: Maps an NCHW batch to one that is `scale` times as large.
        image: A CHW tensor.
        tile_size: The largest side that `network` is given, a multiple of `size_multiple`.
        size_multiple: Each side that `network` is given is padded to a multiple of this.
        scale: The factor by which `network` enlarges its input.
    """
    channel_count, height, width = image.shape
    padding = 0, -width % size_multiple, 0, -height % size_multiple
    padded = F.pad(image, padding, mode="replicate")
    result = torch.zeros(channel_count, scale * padded.shape[1], scale * padded.shape[2])
    overlap = tile_size // 6

    def list_offsets(length: int) -> list[int]:
        return [*range(0, length - tile_size, tile_size - overlap), max(0, length - tile_size)]

    def make_blend_weights(offset: int, length: int) -> Tensor:
        if offset == 0:
            return torch.ones(length)
        return ((torch.arange(length) + 0.5) / (scale * overlap)).clamp(max=1)

    for top, left in product(list_offsets(padded.shape[1]), list_offsets(padded.shape[2])):
        tile = network(padded[None, :, top : top + tile_size, left : left + tile_size])[0].cpu()
        row_count, column_count = tile.shape[1:]
        weights = make_blend_weights(top, row_count).outer(make_blend_weights(left, column_count))
        region = result.narrow(1, scale * top, row_count).narrow(2, scale * left, column_count)
        region.lerp_(tile, weights)
    return result[:, : scale * height, : scale * width]
