"""Face detectors by name: YuNet, or OpenCV's Haar cascades, which need no download."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import cv2
import numpy as np
import numpy.typing as npt
from PIL import Image

from metacloak.faces import haar
from metacloak.faces.alignment import (
    Matrix,
    compute_alignment,
    crop_aligned,
    make_translation,
    warp_array,
)
from metacloak.faces.face import Face, remove_overlapping_faces
from metacloak.faces.model_files import NO_CONFIG, open_onnx_model

FaceDetector = Callable[[Image.Image], list[Face]]
ScoredFace = tuple[float, Face]

MIN_SCORE = 0.7
_MIN_ROTATED_SCORE = 0.85
"""For faces that are found only in a rotated image, where more of them are false."""
_CROP_SIZE, _REFINEMENT_COUNT, _MAX_ROTATION_ERROR_DEGREES = 128, 3, 10
_SEARCH_PIXEL_COUNTS = 1280 * 960, 320 * 320
"""YuNet is trained on faces of 10 to 300 px, so small and large faces are searched separately."""
_HINT = (
    "Set `face_detector` to the path of face_detection_yunet_2023mar.onnx from the OpenCV Zoo. "
    "Without the identity objective, `face_detector='haar'` also works; it needs no download, and "
    "misses more faces."
)


def load_face_detector(name: str) -> FaceDetector:
    """Return the detector `name`: `haar`, `yunet`, or a YuNet file's path or hub id."""
    if name == "haar":
        return haar.find_faces
    with open_onnx_model(name, "face detector", _HINT) as content:
        network = cv2.FaceDetectorYN.create("onnx", content, NO_CONFIG, (320, 320), MIN_SCORE)
        network.detect(np.zeros((320, 320, 3), np.uint8))  # fails for another kind of network
    return partial(_detect_faces, network)


def _detect_faces(network: cv2.FaceDetectorYN, image: Image.Image) -> list[Face]:
    """Return the faces in `image`, at any rotation."""
    rgb = resized = image if image.mode == "RGB" else image.convert("RGB")
    upright: list[ScoredFace] = []
    for pixel_count in _SEARCH_PIXEL_COUNTS:
        scale = min((pixel_count / (image.width * image.height)) ** 0.5, 1)
        size = round(image.width * scale), round(image.height * scale)
        resized = resized.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        pixels, to_image = np.asarray(resized), np.diag([*np.divide(image.size, size), 1])
        upright += _run_network(network, pixels, to_image)
    rotated: list[ScoredFace] = []
    for _ in range(3):
        to_image = to_image @ [[0, -1, pixels.shape[1]], [1, 0, 0], [0, 0, 1]]
        pixels = np.rot90(pixels)
        found = _run_network(network, pixels, to_image)
        rotated += [item for item in found if item[0] >= _MIN_ROTATED_SCORE]
    candidates = [*sorted(upright, reverse=True), *sorted(rotated, reverse=True)]
    scores = {face: score for score, face in candidates}
    faces = remove_overlapping_faces(face for _, face in candidates)
    return [_correct_rotation(network, rgb, face, scores[face]) for face in faces]


def _correct_rotation(
    network: cv2.FaceDetectorYN, image: Image.Image, face: Face, score: float
) -> Face:
    """Return `face` with its true rotation. YuNet gives upright landmarks for a rotated face too.

    The rotation of the crop that scores highest is the one in which the face is upright.
    """
    crop_to_image = (
        make_translation(face.x, face.y)
        @ np.diag([2 * face.side / _CROP_SIZE] * 2 + [1])
        @ make_translation(-_CROP_SIZE / 2, -_CROP_SIZE / 2)
    )
    crop = crop_aligned(image, np.linalg.inv(crop_to_image), _CROP_SIZE)

    def detect_rotated(degrees: float) -> list[ScoredFace]:
        rotation = np.eye(3)
        rotation[:2] = cv2.getRotationMatrix2D((_CROP_SIZE / 2,) * 2, degrees, 1)
        pixels = warp_array(crop, rotation, (_CROP_SIZE,) * 2).astype(np.uint8)
        found = _run_network(network, pixels, crop_to_image @ np.linalg.inv(rotation))
        return [item for item in found if math.dist(item[1][:2], face[:2]) < face.side / 3]

    candidates = [item for degrees in range(0, 360, 45) for item in detect_rotated(degrees)]
    _, best_face = max([(score, face), *candidates], key=itemgetter(0))
    for _ in range(_REFINEMENT_COUNT):  # each detection underestimates the remaining rotation
        _, best_face = max(detect_rotated(_measure_roll(best_face)), default=(0, best_face))
    error = math.remainder(_measure_roll(best_face) - _measure_roll(face), 360)
    return best_face if abs(error) > _MAX_ROTATION_ERROR_DEGREES else face


def _measure_roll(face: Face) -> float:
    """Return the clockwise rotation of `face` in degrees."""
    alignment = compute_alignment(face)
    return math.degrees(math.atan2(alignment[0, 1], alignment[0, 0]))


def _run_network(
    network: cv2.FaceDetectorYN, pixels: npt.NDArray[np.uint8], to_image: Matrix
) -> list[ScoredFace]:
    """Return the faces in the RGB array `pixels`, mapped to the image by `to_image`."""
    network.setInputSize((pixels.shape[1], pixels.shape[0]))
    _, rows = network.detect(np.ascontiguousarray(pixels[..., ::-1]))
    scored_faces = []
    for row in [] if rows is None else rows:
        corner, size, *landmarks = row[:14].reshape(7, 2).astype(np.float64)
        points = np.array([corner + size / 2, *landmarks]) @ to_image[:2, :2].T + to_image[:2, 2]
        (x, y), *image_landmarks = points.tolist()
        side = math.sqrt(size.prod() * np.linalg.det(to_image))
        scored_faces.append((float(row[14]), Face(x, y, side, tuple(map(tuple, image_landmarks)))))
    return scored_faces
