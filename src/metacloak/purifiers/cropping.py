"""The purifiers that keep only a region of an image."""

import logging

import torch
from PIL import Image
from torch import Generator

from metacloak.faces.detection import FaceDetector
from metacloak.purifiers.context import PurifierContext

CORNER_CROP_FRACTION = 0.85
FACE_CROP_SCALE = 1.3
"""The side of a face crop, relative to the distance from brow to chin."""
CENTER_CROP_FRACTION = 0.75
"""The side of the crop without a face, relative to the short side. It fits a miniature's face."""

logger = logging.getLogger(__name__)


def apply_corner_crop(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Keep `CORNER_CROP_FRACTION` of each side of `image`, from a random corner."""
    is_right, is_bottom = torch.randint(2, (2,), generator=generator).tolist()
    width, height = (round(side * CORNER_CROP_FRACTION) for side in image.size)
    left = image.width - width if is_right else 0
    top = image.height - height if is_bottom else 0
    return _crop_image(image, left, top, width, height)


def apply_face_crop(
    image: Image.Image, generator: Generator, context: PurifierContext
) -> Image.Image:
    """Keep a square around the largest face in `image`."""
    return crop_to_face(image, context.detect_faces)


def crop_to_face(image: Image.Image, detect_faces: FaceDetector | None) -> Image.Image:
    """Return a square of `FACE_CROP_SCALE` times the largest face, without resampling.

    An image without a face is cropped too, to its central `CENTER_CROP_FRACTION`, so that a cloak
    gains nothing by hiding the face from the detector. That is logged as a warning.

    Args:
        image: The image to crop.
        detect_faces: A result of `load_face_detector`, or None for a miniature's portrait, whose
            face is always in the center.
    """
    faces = detect_faces(image) if detect_faces else []
    if faces:
        face = max(faces, key=lambda face: face.side)
        center_x, center_y, requested_side = face.x, face.y, FACE_CROP_SCALE * face.side
    else:
        if detect_faces:
            logger.warning("face-crop found no face in an image, and kept its center.")
        center_x, center_y = image.width / 2, image.height / 2
        requested_side = CENTER_CROP_FRACTION * min(image.size)
    side = min(round(requested_side), *image.size)
    left = min(max(round(center_x - side / 2), 0), image.width - side)
    top = min(max(round(center_y - side / 2), 0), image.height - side)
    return _crop_image(image, left, top, side, side)


def _crop_image(image: Image.Image, left: int, top: int, width: int, height: int) -> Image.Image:
    # `Image.crop` rejects the largest phone photos as decompression bombs.
    box = left, top, left + width, top + height
    return image.resize((width, height), Image.Resampling.NEAREST, box)
