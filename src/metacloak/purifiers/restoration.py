"""The purifiers that degrade an image at the training size, and have a model restore it.

Tensors are CHW in [0, 1].
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from metacloak.diffusion.upscaler import SCALE, SIZE_MULTIPLE
from metacloak.imaging.transforms import make_training_tensor, tensor_to_image
from metacloak.purifiers.context import PurifierContext
from metacloak.purifiers.tiles import apply_in_tiles
from metacloak.purifiers.total_variation import minimize_total_variation

UPSCALER_TILE_SIZE = 192
NOISE_LEVEL, GUIDANCE_SCALE = 20, 9.0
"""The upscaler's settings in the paper's two purifiers, `sr` and `tvm`."""
TVM_SIDE, TVM_MIN_SIDE, TVM_WEIGHT, TVM_DROPOUT = 64, 32, 0.01, 0.02
NOISY_UPSCALE_SIGMA, NOISY_UPSCALE_NOISE_LEVEL = 0.05, 320
DIFFUSION_STRENGTH, DIFFUSION_STEP_COUNT = 0.15, 100


def apply_super_resolution(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Shrink `image` to a quarter of the training size, and upscale it."""
    pixels = make_training_tensor(image, context.resolution)
    small = _resize_bicubic(pixels, _divide_size(pixels, SCALE))
    large = _upscale_with_prompt(small, generator, context)
    return tensor_to_image(_resize_bicubic(large, pixels.shape[1:]))


def apply_total_variation(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Solve equation 11 on a thumbnail of `image`, and upscale the result (appendix C.6)."""
    pixels = make_training_tensor(image, context.resolution)
    short_side = min(pixels.shape[1:])
    thumbnail_side = min(short_side, max(short_side // 8, TVM_MIN_SIDE))
    thumbnail = _resize_bicubic(pixels, _divide_size(pixels, short_side / thumbnail_side))
    mask = torch.rand(thumbnail.shape, generator=generator) >= TVM_DROPOUT
    # The first term grows with the side and the second with the area: keep the paper's ratio.
    weight = TVM_WEIGHT * TVM_SIDE / thumbnail[0].numel() ** 0.5
    smoothed = minimize_total_variation(thumbnail, mask, weight).clamp(0, 1)
    large = _upscale_with_prompt(smoothed, generator, context)
    if SCALE * thumbnail_side < short_side:
        quarter = _resize_bicubic(large, _divide_size(pixels, SCALE))
        large = _upscale_with_prompt(quarter, generator, context)
    return tensor_to_image(_resize_bicubic(large, pixels.shape[1:]))


def apply_noisy_upscaling(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Add Gaussian noise to `image`, upscale it without a prompt, and shrink it again."""

    def upscale_tile(tile: Tensor) -> Tensor:
        return context.upscale(
            tile, NOISY_UPSCALE_NOISE_LEVEL, generator, prompt="", guidance_scale=1
        )

    pixels = make_training_tensor(image, context.resolution)
    noise = NOISY_UPSCALE_SIGMA * torch.randn(pixels.shape, generator=generator)
    noisy = (pixels + noise).clamp(0, 1)
    large = apply_in_tiles(upscale_tile, noisy, UPSCALER_TILE_SIZE, SIZE_MULTIPLE, SCALE)
    return tensor_to_image(_resize_bicubic(large, pixels.shape[1:]))


def apply_diffusion(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Add noise to the latents of `image`, and denoise them with the attacker's model."""
    model = context.model
    assert model is not None

    def regenerate_tile(tile: Tensor) -> Tensor:
        return model.regenerate_images(tile, DIFFUSION_STRENGTH, DIFFUSION_STEP_COUNT, generator)

    pixels = make_training_tensor(image, context.resolution)
    tile_size = 2 * model.resolution
    return tensor_to_image(
        apply_in_tiles(regenerate_tile, pixels, tile_size, model.vae_scale_factor)
    )


def format_prompt(class_name: str) -> str:
    """Return the prompt that the paper's authors give the upscaler, for `class_name`."""
    return f"A photo of a {class_name}"


def upscale_lanczos(
    images: Tensor, noise_level: int, generator: Generator, *, prompt: str, guidance_scale: float
) -> Tensor:
    """Interpolate the NCHW `images`. This `UpscaleFunction` ignores its other arguments."""
    height, width = (SCALE * side for side in images.shape[2:])
    planes = (Image.fromarray(plane.numpy()) for plane in images.flatten(0, 1))
    large = [np.array(plane.resize((width, height), Image.Resampling.LANCZOS)) for plane in planes]
    return torch.from_numpy(np.stack(large)).view(len(images), -1, height, width).clamp(0, 1)


def _upscale_with_prompt(pixels: Tensor, generator: Generator, context: PurifierContext) -> Tensor:
    prompt = format_prompt(context.class_name)

    def upscale_tile(tile: Tensor) -> Tensor:
        return context.upscale(
            tile, NOISE_LEVEL, generator, prompt=prompt, guidance_scale=GUIDANCE_SCALE
        )

    return apply_in_tiles(upscale_tile, pixels, UPSCALER_TILE_SIZE, SIZE_MULTIPLE, SCALE)


def _divide_size(pixels: Tensor, divisor: float) -> list[int]:
    return [round(side / divisor) for side in pixels.shape[1:]]


def _resize_bicubic(pixels: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(pixels[None], tuple(size), mode="bicubic", antialias=True)[0].clamp(0, 1)
