"""Give an original the treatment that a protected file had, so that only the cloak differs."""

import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, JpegImagePlugin

from metacloak.checking.pairing import read_opaque_pixels
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS
from metacloak.purifiers.pipeline import PurifierPipeline

UPLOAD_CHAIN = ("social",)
UPLOAD_RESOLUTION = 512
"""Selects the size limit of a real site in `social`, whatever the encoder's resolution."""
_ALIGNMENT_SIDE = 512
_MAX_DISPLACEMENT_PIXELS = 1.5


class ControlledImage(NamedTuple):
    """An image, and its original at the same size and through the same codec."""

    image: Image.Image
    control: Image.Image


def resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize `image` to `size` with the filter that `protect` uses for `max_size`."""
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


def read_with_control(image: InputImage, original: Image.Image) -> ControlledImage:
    """Return the pixels of `image`, and `original` resized and encoded as `image` was."""
    control = resize_image(original, image.size)
    content = image.content if isinstance(image.content, bytes) else b""
    if content.startswith(b"\xff\xd8"):
        header, file = JpegImagePlugin.JpegImageFile(io.BytesIO(content)), io.BytesIO()
        subsampling = JpegImagePlugin.get_sampling(header)
        control.save(file, "JPEG", qtables=header.quantization, subsampling=subsampling)
        control = FORMATS["jpeg"].decode(file.getvalue())
    elif content[8:12] == b"WEBP" and b"VP8L" not in content[:64]:
        # A WebP file does not record its quality, so the default one is assumed.
        control = FORMATS["webp"].encode_and_decode(control)
    return ControlledImage(read_opaque_pixels(image), control)


def simulate_upload(source: ControlledImage, purifiers: PurifierPipeline) -> ControlledImage:
    """Return both images of `source` after `purifiers` has applied `UPLOAD_CHAIN`."""
    [image] = purifiers.iter_purified([source.image], UPLOAD_CHAIN, seed=0)
    [control] = purifiers.iter_purified([source.control], UPLOAD_CHAIN, seed=0)
    return ControlledImage(image, control)


def is_aligned(image: Image.Image, original: Image.Image) -> bool:
    """Return whether `image` shows the whole of `original`, neither cropped nor shifted."""
    scale = min(1, _ALIGNMENT_SIDE / max(image.size))
    width, height = (round(side * scale) for side in image.size)
    template, moving = (
        np.asarray(resize_image(pixels, (width, height)).convert("L"), np.float32)
        for pixels in (original, image)
    )
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        _, warp = cv2.findTransformECC(template, moving, identity.copy(), cv2.MOTION_AFFINE)
    except cv2.error:  # the estimate did not converge
        return False
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    return bool(np.abs((warp - identity) @ corners).max() <= _MAX_DISPLACEMENT_PIXELS)
