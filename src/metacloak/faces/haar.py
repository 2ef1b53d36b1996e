"""Face detection with the Haar cascades that OpenCV ships. It gives no landmarks."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any

import cv2
import numpy as np
from PIL import Image

from metacloak.errors import ModelError
from metacloak.faces.face import Face, remove_overlapping_faces

_SEARCH_SIDE = 240
"""The short side of the searched image. The cascades' 20 px window is a twelfth of it."""
_MIN_FACE_SIDE = 16
"""In pixels of the input. It skips the slowest scales where a small image is enlarged."""
_SCALE_FACTOR = 1.1
_ROTATIONS_DEGREES = 0, -25, 25
_FRONTAL_CASCADE = "frontalface_alt2"
_CASCADES = (_FRONTAL_CASCADE, False), ("profileface", False), ("profileface", True)
"""Each name, and whether the image is mirrored: the profile cascade detects only one side."""
_MIN_UPRIGHT_FRONTAL_NEIGHBORS, _MIN_OTHER_NEIGHBORS = 3, 6


def find_faces(image: Image.Image) -> list[Face]:
    """Return the frontal and profile faces in `image` that are rotated by up to about 40°."""
    width, height = (_SEARCH_SIDE * side // min(image.size) for side in image.size)
    pixels = np.asarray(image.convert("L").resize((width, height), reducing_gap=2))
    equalized, scale = cv2.createCLAHE(2, (4, 4)).apply(pixels), image.width / width
    candidates = _run_cascades(equalized, round(_MIN_FACE_SIDE / scale))
    return remove_overlapping_faces(
        Face(scale * face.x, scale * face.y, scale * face.side) for face in candidates
    )


def _run_cascades(pixels: cv2.typing.MatLike, min_side: int) -> Iterator[Face]:
    """Yield the detections of at least `min_side` px, from the most reliable cascade first."""
    height, width = pixels.shape
    for (name, is_mirrored), degrees in product(_CASCADES, _ROTATIONS_DEGREES):
        matrix = np.array(cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1))
        if is_mirrored:
            matrix[0] *= -1
        corners = matrix @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        matrix[:, 2] -= corners.min(1)
        size = np.ptp(corners, axis=1).round().astype(int).tolist()
        is_upright_frontal = name == _FRONTAL_CASCADE and degrees == 0
        boxes = _load_cascade(name).detectMultiScale(
            cv2.warpAffine(pixels, matrix, size),
            _SCALE_FACTOR,
            _MIN_UPRIGHT_FRONTAL_NEIGHBORS if is_upright_frontal else _MIN_OTHER_NEIGHBORS,
            minSize=(min_side, min_side),
        )
        for left, top, side, _ in boxes:
            x, y = cv2.invertAffineTransform(matrix) @ [left + side / 2, top + side / 2, 1]
            yield Face(float(x), float(y), float(side))


@cache
def _load_cascade(name: str) -> Any:
    if not hasattr(cv2, "CascadeClassifier"):  # all OpenCV packages install to one directory
        raise ModelError(
            "Another OpenCV package has replaced the one that has the Haar cascades.",
            hint="Run `pip install --force-reinstall --no-deps opencv-contrib-python-headless`.",
        )
    # On Windows, OpenCV cannot open a path with non-ASCII characters.
    text = (files("cv2") / "data" / f"haarcascade_{name}.xml").read_text("utf-8")
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    cascade = cv2.CascadeClassifier()
    cascade.read(storage.getFirstTopLevelNode())
    return cascade
