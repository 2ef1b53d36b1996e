"""Convert NumPy arrays and torch tensors to PIL images, without importing torch."""

from typing import Any

import numpy as np
from PIL import Image

from metacloak.errors import InputError

_CHANNEL_COUNTS = 1, 3, 4
_MAX_RANGE_ERROR = 0.5 / 255
"""Float values this far outside [0, 1] round to a valid 8-bit value."""
_ACCEPTED_ARRAYS = (
    "Pass uint8 values, or floats in [0, 1], with shape HW, HWC, CHW, NHWC or NCHW and 1, 3 (RGB) "
    "or 4 (RGBA) channels."
)


def convert_array_to_images(array: object) -> list[Image.Image]:
    """Return a copy of each image in `array`, or raise an `InputError` that lists the layouts."""
    values = _convert_to_numpy(array)
    description = f"an array of shape {list(values.shape)} and type {values.dtype}"
    batch = values[..., None] if values.ndim == 2 else values
    if batch.ndim == 3:
        batch = batch[None]
    if batch.ndim == 4 and batch.shape[-1] not in _CHANNEL_COUNTS:
        batch = np.moveaxis(batch, 1, -1)
    has_image_shape = batch.ndim == 4 and batch.shape[-1] in _CHANNEL_COUNTS and batch.size > 0
    if not has_image_shape or not (batch.dtype == np.uint8 or batch.dtype.kind == "f"):
        raise InputError(f"Cannot read {description} as an image.", hint=_ACCEPTED_ARRAYS)
    if batch.dtype != np.uint8:
        minimum, maximum = float(batch.min()), float(batch.max())
        if not (minimum > -_MAX_RANGE_ERROR and maximum < 1 + _MAX_RANGE_ERROR):  # also NaN
            raise InputError(
                f"Cannot read {description}: its values range from {minimum:g} to {maximum:g}.",
                hint=_ACCEPTED_ARRAYS,
            )
    return [_convert_to_image(pixels) for pixels in batch]


def _convert_to_numpy(array: Any) -> np.ndarray[Any, Any]:
    if hasattr(array, "detach"):  # a torch tensor; NumPy has no bfloat16
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    return np.asarray(array)


def _convert_to_image(pixels: np.ndarray[Any, Any]) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = np.rint(255 * pixels.astype(np.float32))
    pixels = pixels.astype(np.uint8, order="C")
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
