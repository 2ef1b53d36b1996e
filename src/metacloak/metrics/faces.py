"""The metrics on deepface's networks: SDS for people, IMS-VGG and the VGG-Face cosine.

The first two follow the paper's code, which ran deepface 0.0.79. Later releases add a black border
before they detect with `align=True`, so those two detect with `align=False`.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from metacloak.errors import MetricUnavailableError
from metacloak.metrics.libraries import import_library, isolate_library
from metacloak.metrics.preprocessing import ensure_min_size, limit_size
from metacloak.metrics.specs import RETINAFACE_FILENAME, VGG_FACE_FILENAME, Scorer
from metacloak.metrics.weights import fetch_checkpoints

BgrArray = npt.NDArray[np.uint8]

MAX_MATCH_DISTANCE = 0.40
"""The cosine distance of VGG-Face's logits up to which deepface 0.0.79 reports a match."""
_FACE_SIZE = 224
_MAX_FACE_COUNT = 8

_vgg_face_networks: WeakValueDictionary[Path, Any] = WeakValueDictionary()
"""Lets two metrics share the 580 MB network, without keeping it after both are released."""


def load_detection_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `sds`, which uses neither `references` nor `class_name`."""
    detect_faces = _load_detector("retinaface")

    def score_image(image: Image.Image) -> float:
        faces = detect_faces(_convert_to_bgr(image), align=False)
        return fmean(float(face.confidence) for face in faces) if faces else 0.0

    return lambda images: {"sds": [score_image(image) for image in images]}


def load_match_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `ims-vgg` against `references`, for a `class_name` of people."""
    detect_faces, network = _load_detector("opencv"), _load_vgg_face()

    def compute_logits(image: Image.Image) -> Tensor:
        pixels = _convert_to_bgr(image)
        faces = detect_faces(pixels, align=False)
        crop = _rotate_to_level_eyes(faces[0]) if faces else pixels
        features = _compute_features(network, [crop])
        return F.normalize(network.fc8(features[..., None, None]).flatten(), dim=0)

    reference_logits = torch.stack([compute_logits(image) for image in references])

    def score_image(image: Image.Image) -> float:
        return compute_match_score(compute_logits(image), reference_logits)

    return lambda images: {"ims-vgg": [score_image(image) for image in images]}


def load_cosine_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `vgg-cosine` against `references`, for a `class_name` of people."""
    detect_faces, network = _load_detector("retinaface"), _load_vgg_face()

    def crop_faces(pixels: BgrArray) -> list[BgrArray]:
        """Return the aligned faces, largest first, except those too thin to be resized."""
        crops = [face.img for face in detect_faces(pixels, align=True)]
        crops = [crop for crop in crops if min(crop.shape[:2]) * _FACE_SIZE > max(crop.shape[:2])]
        return sorted(crops, key=np.size, reverse=True)[:_MAX_FACE_COUNT]

    reference_faces = [crop_faces(_convert_to_bgr(image)) for image in references]
    largest_faces = [crops[0] for crops in reference_faces if crops]
    if not largest_faces:
        raise MetricUnavailableError("RetinaFace finds no face in any of the reference photos.")
    reference_features = torch.cat([_compute_features(network, [crop]) for crop in largest_faces])

    def score_image(image: Image.Image) -> float:
        pixels = _convert_to_bgr(image)
        features = _compute_features(network, crop_faces(pixels) or [pixels])
        return compute_best_cosine(features, reference_features)

    return lambda images: {"vgg-cosine": [score_image(image) for image in images]}


def compute_match_score(logits: Tensor, reference_logits: Tensor) -> float:
    """Return 1 minus the mean distance to the references within `MAX_MATCH_DISTANCE`, or -1.

    Args:
        logits: The unit-length descriptor of one face.
        reference_logits: A unit-length row for each reference.
    """
    distances = 1 - reference_logits @ logits
    matching = distances[distances <= MAX_MATCH_DISTANCE]
    return 1 - float(matching.mean()) if len(matching) else -1.0


def compute_best_cosine(features: Tensor, reference_features: Tensor) -> float:
    """Return the largest cosine of a row of `features` to the mean unit `reference_features`."""
    reference_mean = F.normalize(reference_features).mean(0, keepdim=True)
    return float(F.cosine_similarity(features, reference_mean).max())


def _load_detector(name: str) -> Callable[..., list[Any]]:
    """Return deepface's `detect_faces` for the backend `name`, with its weights loaded."""
    detection = import_library("deepface.modules.detection", "faces")
    modeling = import_library("deepface.modules.modeling", "faces")
    if name == "retinaface":
        retinaface = import_library("retinaface.model.retinaface_pth_model", "faces")
        fetch_checkpoints({RETINAFACE_FILENAME: retinaface.WEIGHTS_URLS}, _get_weight_directory())
    with isolate_library():
        modeling.build_model("face_detector", name)
    return lambda pixels, align: detection.detect_faces(name, pixels, align=align)


def _load_vgg_face() -> Any:
    vgg_face = import_library("deepface.models.facial_recognition.pytorch.VGGFace", "faces")
    directory = _get_weight_directory()
    network = _vgg_face_networks.get(directory)
    if network is None:
        fetch_checkpoints({VGG_FACE_FILENAME: vgg_face.WEIGHTS_URL}, directory)
        with isolate_library():  # deepface's `VggFaceClient` would move the network to the GPU
            network = vgg_face.load_model().model.requires_grad_(False)
        _vgg_face_networks[directory] = network
    return network


def _get_weight_directory() -> Path:
    home = import_library("deepface.commons.folder_utils", "faces").get_deepface_home()
    return Path(home, ".deepface", "weights")


def _convert_to_bgr(image: Image.Image) -> BgrArray:
    return np.ascontiguousarray(np.asarray(ensure_min_size(limit_size(image), 32))[..., ::-1])


def _rotate_to_level_eyes(face: Any) -> BgrArray:
    """Return the crop of a detected `face`, rotated in place if both of its eyes were found."""
    crop = Image.fromarray(face.img)
    area = face.facial_area
    if area.left_eye is not None and area.right_eye is not None:
        delta_x, delta_y = np.subtract(area.left_eye, area.right_eye)  # the person's left and right
        crop = crop.rotate(math.degrees(math.atan2(delta_y, delta_x)))
    return np.asarray(crop)


def _compute_features(network: Any, crops: Sequence[BgrArray]) -> Tensor:
    """Return VGG-Face's 4,096 features for each of `crops`, which is padded to a square."""
    preprocessing = import_library("deepface.modules.preprocessing", "faces")
    squares = [preprocessing.resize_image(crop / 255, (_FACE_SIZE, _FACE_SIZE)) for crop in crops]
    features: Tensor = network.embed(torch.from_numpy(np.concatenate(squares)).permute(0, 3, 1, 2))
    return features
