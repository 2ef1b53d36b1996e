"""JPEG compression of NCHW batches on their device, with a straight-through gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from metacloak.cloak.lattice import (
    MACROBLOCK_SIDE,
    RGB_TO_YCBCR,
    YCBCR_TO_RGB,
    compute_block_dct,
    invert_block_dct,
    mix_channels,
    read_standard_steps,
)
from metacloak.imaging.transforms import copy_to_device, resize_tensor

_MAX_OUTPUT_SCALE = 2
"""A larger image is simulated at this scale, which slightly overstates its encoding error."""


def simulate_jpeg(images: Tensor, qualities: Sequence[int], subsamples: bool = True) -> Tensor:
    """Return what libjpeg makes of `images`, apart from the rounding in its integer DCT.

    The gradient passes through the quantization unchanged, and through the subsampling exactly.

    Args:
        images: An RGB batch in [0, 1].
        qualities: libjpeg's quality for each image.
        subsamples: Whether the chroma is subsampled 4:2:0.
    """
    smooth = images
    if subsamples:
        luma = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        chroma = F.avg_pool2d(images - luma, 2, ceil_mode=True)
        smooth = luma + F.interpolate(chroma, images.shape[2:], mode="bilinear")
    return smooth + (_encode_and_decode(images, qualities, subsamples) - smooth).detach()


def simulate_output_encoding(
    images: Tensor, format_name: str, quality: int, scale: float
) -> Tensor:
    """Return `images` plus the error of writing them. WebP is modelled as a subsampled JPEG.

    Args:
        images: An RGB batch in [0, 1], at the trainer's scale.
        format_name: `png`, `jpeg` or `webp`.
        quality: The encoder's quality.
        scale: The written image's size, relative to `images`.
    """
    if format_name == "png":
        return images
    scale = min(max(scale, 1), _MAX_OUTPUT_SCALE)
    enlarged = F.interpolate(images, scale_factor=scale, mode="bilinear")
    decoded = simulate_jpeg(enlarged, [quality] * len(images), subsamples=format_name == "webp")
    return images + resize_tensor(decoded - enlarged, images.shape[2:])


@torch.no_grad()
def _encode_and_decode(images: Tensor, qualities: Sequence[int], subsamples: bool) -> Tensor:
    height, width = images.shape[2:]
    padding = 0, -width % MACROBLOCK_SIDE, 0, -height % MACROBLOCK_SIDE
    pixels = _round_to_samples(F.pad(255 * images - 128, padding, "replicate"))
    luma, chroma = _round_to_samples(mix_channels(RGB_TO_YCBCR, pixels)).split([1, 2], dim=1)
    steps = torch.tensor([read_standard_steps(quality) for quality in qualities])
    luma_steps, chroma_steps = copy_to_device(steps, images.device)[:, :, None, None].chunk(2, 1)
    luma = _quantize_blocks(luma, luma_steps)
    if subsamples:
        chroma = _quantize_blocks(F.avg_pool2d(chroma, 2).round(), chroma_steps)
        chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear").round()
    else:
        chroma = _quantize_blocks(chroma, chroma_steps)
    pixels = _round_to_samples(mix_channels(YCBCR_TO_RGB, torch.cat([luma, chroma], 1)))
    return (pixels[..., :height, :width] + 128) / 255


def _quantize_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    coefficients = compute_block_dct(planes).div_(steps).round_().mul_(steps)
    return _round_to_samples(invert_block_dct(coefficients))


def _round_to_samples(values: Tensor) -> Tensor:
    """Round `values` in place to JPEG's level-shifted 8-bit samples."""
    return values.round_().clamp_(-128, 127)
