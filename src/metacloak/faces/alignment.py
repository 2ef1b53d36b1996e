"""Similarity transforms between an image and the aligned face that recognizers take."""

import math

import cv2
import numpy as np
import numpy.typing as npt
from PIL import Image

from metacloak.faces.face import Face

Matrix = npt.NDArray[np.float64]
"""A 3 x 3 affine transform of coordinates in which pixel centers are at half-integers."""

FACE_SIZE = 112
_TEMPLATE = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
) + (0.5 + 0.5j)
"""ArcFace's positions of the five landmarks in an aligned face, as x + iy."""


def compute_alignment(face: Face) -> Matrix:
    """Return the least-squares similarity from the landmarks of `face` to the template."""
    points = np.array([complex(x, y) for x, y in face.landmarks])
    centered = points - points.mean()
    factor = np.vdot(centered, _TEMPLATE) / np.vdot(centered, centered)
    offset = _TEMPLATE.mean() - factor * points.mean()
    return np.array(
        [
            [factor.real, -factor.imag, offset.real],
            [factor.imag, factor.real, offset.imag],
            [0, 0, 1],
        ]
    )


def make_translation(x: float, y: float) -> Matrix:
    """Return the transform that adds (`x`, `y`)."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def get_scale(matrix: Matrix) -> float:
    """Return the factor by which the similarity `matrix` multiplies lengths."""
    return math.hypot(matrix[0, 0], matrix[1, 0])


def compute_bounds(matrix: Matrix, side: int, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the box of the square [0, `side`]² under `matrix`, clipped to an image of `size`."""
    corners = (matrix @ [[0, side, 0, side], [0, 0, side, side], [1, 1, 1, 1]])[:2]
    left, top = np.floor(corners.min(1)).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(corners.max(1)).clip(0, size).astype(int).tolist()
    return left, top, right, bottom


def warp_array(
    values: npt.NDArray[np.float32], matrix: Matrix, size: tuple[int, int]
) -> npt.NDArray[np.float32]:
    """Return the HW or HWC array `values` under `matrix`, at `size`, with its border repeated."""
    centered = make_translation(-0.5, -0.5) @ matrix @ make_translation(0.5, 0.5)
    warped = cv2.warpAffine(values, centered[:2], size, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(warped, np.float32)


def crop_aligned(
    image: Image.Image, matrix: Matrix, side: int = FACE_SIZE
) -> npt.NDArray[np.float32]:
    """Return `image` under `matrix` as an antialiased HWC RGB square of `side`, in 0..255."""
    box = compute_bounds(np.linalg.inv(matrix), side, image.size)
    width, height = box[2] - box[0], box[3] - box[1]
    scale = min(1.5 * get_scale(matrix), 1)
    size = math.ceil(width * scale), math.ceil(height * scale)
    region = image.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=2).convert("RGB")
    to_image = make_translation(*box[:2]) @ np.diag([width / size[0], height / size[1], 1])
    return warp_array(np.asarray(region, np.float32), matrix @ to_image, (side, side))
