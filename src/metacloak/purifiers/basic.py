"""The purifiers that need no model.

Each `apply_*` function has the signature of `PurifierSpec.function`. The others take a PIL image.
"""

import cv2
import numpy as np
from kornia.filters import gaussian_blur2d
from PIL import Image
from torch import Generator

from metacloak.errors import MissingDependencyError
from metacloak.imaging.transforms import (
    compress_jpeg,
    make_training_tensor,
    resize_short_side,
    tensor_to_image,
)
from metacloak.purifiers.context import PurifierContext

BLUR_KERNEL_SIZE, BLUR_SIGMA = 7, 1.4
JPEG_QUALITY = 75
SOCIAL_MAX_SIDE, SOCIAL_QUALITY = 1280, 70
BILATERAL_PASS_COUNT, BILATERAL_DIAMETER, BILATERAL_SIGMA = 64, 5, 8
GUIDED_PASS_COUNT, GUIDED_RADIUS, GUIDED_EPSILON = 4, 4, 16


def apply_blur(image: Image.Image, generator: Generator, context: PurifierContext) -> Image.Image:
    """Blur `image` at the training size."""
    batch = make_training_tensor(image, context.resolution)[None]
    return tensor_to_image(gaussian_blur2d(batch, BLUR_KERNEL_SIZE, (BLUR_SIGMA, BLUR_SIGMA))[0])


def apply_jpeg(image: Image.Image, generator: Generator, context: PurifierContext) -> Image.Image:
    """Compress `image` at the training size."""
    return compress_jpeg(resize_short_side(image, context.resolution), JPEG_QUALITY)


def apply_jpeg_halving(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Compress `image` at the training size and halve it. The trainer enlarges it again."""
    return compress_and_halve(resize_short_side(image, context.resolution))


def apply_adverse_cleaner(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Filter `image` at the training size, where the filters' radii match the cloak's detail."""
    return run_adverse_cleaner(resize_short_side(image, context.resolution))


def apply_grayscale(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Remove the color of `image` at its own size."""
    return convert_to_grayscale(image)


def apply_social_upload(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Resize and compress `image` as a social network does."""
    return simulate_social_upload(image, context.resolution)


def compress_and_halve(image: Image.Image) -> Image.Image:
    """Return `image` after JPEG compression at `JPEG_QUALITY` and halving with Lanczos."""
    width, height = (max(1, side // 2) for side in image.size)
    compressed = compress_jpeg(image.convert("RGB"), JPEG_QUALITY)
    return compressed.resize((width, height), Image.Resampling.LANCZOS)


def run_adverse_cleaner(image: Image.Image) -> Image.Image:
    """Return `image` after AdverseCleaner: bilateral filters, then filters guided by `image`."""
    if not hasattr(cv2, "ximgproc"):  # every OpenCV package installs to the same directory
        raise MissingDependencyError(
            "The purifier adverse-cleaner needs cv2.ximgproc, which this OpenCV package lacks.",
            hint="Run `pip install --force-reinstall --no-deps opencv-contrib-python-headless`.",
        )
    guide = np.asarray(image.convert("RGB"), np.float32)
    pixels: cv2.typing.MatLike = guide
    for _ in range(BILATERAL_PASS_COUNT):
        pixels = cv2.bilateralFilter(pixels, BILATERAL_DIAMETER, BILATERAL_SIGMA, BILATERAL_SIGMA)
    for _ in range(GUIDED_PASS_COUNT):
        pixels = cv2.ximgproc.guidedFilter(guide, pixels, GUIDED_RADIUS, GUIDED_EPSILON)
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))


def convert_to_grayscale(image: Image.Image) -> Image.Image:
    """Return an RGB image with the ITU-R 601 luma of `image` in each channel."""
    return image.convert("L").convert("RGB")


def simulate_social_upload(image: Image.Image, resolution: int) -> Image.Image:
    """Return `image` after a platform's size limit and JPEG compression.

    Args:
        image: An RGB image.
        resolution: The attacker's training size. Below 512 px the limit shrinks in proportion.
    """
    scale = SOCIAL_MAX_SIDE * min(1, resolution / 512) / max(image.size)
    if scale < 1:
        width, height = (max(1, round(side * scale)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    return compress_jpeg(image, SOCIAL_QUALITY)
