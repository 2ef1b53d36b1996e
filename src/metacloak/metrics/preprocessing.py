"""Convert images of any size and mode to a metric's input, in batches."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

BATCH_SIZE = 8
MAX_SHORT_SIDE = 1024
"""Larger images are shrunk to this before a metric's own preprocessing."""
_MAX_ASPECT_RATIO = 4
"""Bounds the long side, as a multiple of the requested short side."""


def limit_size(image: Image.Image, short_side: int = MAX_SHORT_SIDE) -> Image.Image:
    """Return `image` in RGB with at most `short_side` and a bounded long side, never enlarged."""
    scale = min(1, short_side / min(image.size), _MAX_ASPECT_RATIO * short_side / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)


def ensure_min_size(image: Image.Image, side: int) -> Image.Image:
    """Return `image` with each side that is shorter than `side` stretched to it."""
    size = max(image.width, side), max(image.height, side)
    return image.resize(size, Image.Resampling.BICUBIC)


def resize_to_short_side(image: Image.Image, short_side: int) -> Image.Image:
    """Return `image` in RGB, resized bilinearly to `short_side` and a bounded long side."""
    width, height = (
        min(short_side * side // min(image.size), _MAX_ASPECT_RATIO * short_side)
        for side in image.size
    )
    return image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)


def preprocess_images(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    """Return the NCHW batch that the transformers image `processor` makes of `images`."""
    # A processor resizes before it crops, which takes unbounded memory for a thin image.
    limited = [limit_size(image) for image in images]
    bounded = [ensure_min_size(image, max(image.size) // 32) for image in limited]
    pixels: Tensor = processor(bounded, return_tensors="pt").pixel_values
    return pixels


@torch.no_grad()
def embed_images(
    images: Sequence[Image.Image], encode_batch: Callable[[Sequence[Image.Image]], Tensor]
) -> Tensor:
    """Return a unit-length row for each of `images`, from `encode_batch` in small batches."""
    rows = [encode_batch(batch) for batch in batched(images, BATCH_SIZE, strict=False)]
    return F.normalize(torch.cat(rows), dim=-1)
