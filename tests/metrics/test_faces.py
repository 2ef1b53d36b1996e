import importlib
import math
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from metacloak.metrics import faces
from metacloak.metrics.evaluator import load_evaluator


def make_unit_vectors(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def compute_cosine(degrees):
    return math.cos(math.radians(degrees))


@pytest.mark.parametrize(
    ("reference_degrees", "expected"),
    [((10, 53, 54), (compute_cosine(10) + compute_cosine(53)) / 2), ((54, 180), -1)],
)
def test_match_score_averages_references_within_threshold(reference_degrees, expected):
    score = faces.compute_match_score(
        make_unit_vectors(0)[0], make_unit_vectors(*reference_degrees)
    )
    assert score == pytest.approx(expected)


def test_best_cosine_compares_best_face_with_mean_unit_reference():
    references = make_unit_vectors(0, 40) * torch.tensor([[1], [5]])
    cosine = faces.compute_best_cosine(3 * make_unit_vectors(170, 100), references)
    assert cosine == pytest.approx(compute_cosine(80), abs=1e-6)


def test_rotation_levels_eyes():
    crop = np.zeros((64, 64, 3), np.uint8)
    crop[20:25, 14:19] = crop[34:39, 44:49] = 255
    area = SimpleNamespace(right_eye=(16, 22), left_eye=(46, 36))
    rotated = faces._rotate_to_level_eyes(SimpleNamespace(img=crop, facial_area=area))
    left_rows, right_rows = (np.nonzero(half)[0] for half in np.hsplit(rotated, 2))
    assert left_rows.mean() == pytest.approx(right_rows.mean(), abs=0.7)


@pytest.fixture
def deepface(tmp_path, monkeypatch):
    """The library with an empty weights directory, no network, and nothing loaded yet."""

    def reject_request(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setenv("DEEPFACE_HOME", str(tmp_path))
    monkeypatch.setenv("DEEPFACE_BACKEND_ENGINE", "pytorch")
    library = pytest.importorskip("deepface.DeepFace")
    (tmp_path / ".deepface" / "weights").mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr("requests.head", reject_request)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # At its own 1024 px, RetinaFace takes seconds for each image.
    monkeypatch.setattr("retinaface.commons.preprocess.resize_image", lambda image, *_: (image, 1))
    yield library
    vars(library.modeling).pop("cached_models", None)
    vars(importlib.import_module("retinaface.RetinaFace")).pop("model", None)


@pytest.fixture
def set_confidence(deepface, tmp_path, seeded_rng):
    """Save both networks with random weights and a settable detection confidence."""
    from deepface.models.facial_recognition.pytorch.VGGFace import VggFaceBaseModel
    from retinaface.model.retinaface_pth_model import RetinaFace

    directory = tmp_path / ".deepface" / "weights"
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in VggFaceBaseModel().state_dict().items()}
    state_dict = {}
    for key, shape in shapes.items():  # overlapping rows of one sample keep the file small
        values = torch.randn(sum(shape) + shape[1:].numel()) * (2 / shape[1:].numel()) ** 0.5
        rows = values.as_strided((shape[0], shape[1:].numel()), (1, 1))
        state_dict[key] = rows.view(shape) if len(shape) > 1 else torch.zeros(shape)
    torch.save(state_dict, directory / "vgg_face_weights.pth")

    state_dict = RetinaFace().state_dict()
    for key, value in state_dict.items():
        if key.startswith("face_rpn"):
            value.zero_()
        if key.endswith("cls_score.bias"):
            value[2:] = -10
    state_dict["face_rpn_stride32.cls_score.bias"][2] = math.log(0.95 / 0.05)
    torch.save(state_dict, directory / "retinaface.pth")

    def set_detection_confidence(confidence):
        head = deepface.build_model("retinaface", "face_detector").model.face_rpn_stride32
        head.cls_score.bias.data[2] = math.log(confidence / (1 - confidence))

    return set_detection_confidence


def measure_similarity(first, second):
    return torch.cosine_similarity(first, second, dim=0).item()


def test_sds_and_cosine_match_deepface(
    deepface, set_confidence, make_image, add_noise, edge_case_images, monkeypatch, capfd
):
    reference, image = make_image(64, 48), add_noise(make_image(40, 64, seed=1), 40)
    capfd.readouterr()
    evaluator = load_evaluator(["sds", "vgg-cosine"], [reference], "person")
    detector = deepface.build_model("retinaface", "face_detector")
    detect_faces = Mock(wraps=detector.detect_faces)
    monkeypatch.setattr(detector, "detect_faces", detect_faces)
    scores = evaluator.score_images([image.convert("RGBA")])
    assert capfd.readouterr() == ("", "")
    input_shapes = [call.args[0].shape[:2] for call in detect_faces.call_args_list]
    assert input_shapes == [(64, 40), (128, 80)]  # only vgg-cosine has deepface's border

    def compute_embedding(image):
        options = {"detector_backend": "retinaface", "enforce_detection": False}
        (face,) = deepface.represent(np.array(image)[..., ::-1], **options)
        return torch.tensor(face["embedding"])

    reference_embedding = compute_embedding(reference)
    face_cosine = measure_similarity(reference_embedding, compute_embedding(image))
    assert face_cosine < 0.99
    assert scores == {
        "sds": [pytest.approx(0.95)],
        "vgg-cosine": [pytest.approx(face_cosine, abs=1e-4)],
    }

    set_confidence(0.5)  # below RetinaFace's threshold, so the whole image is embedded
    image_cosine = measure_similarity(reference_embedding, compute_embedding(image))
    assert abs(image_cosine - face_cosine) > 1e-3
    assert evaluator.score_images([image]) == {
        "sds": [0],
        "vgg-cosine": [pytest.approx(image_cosine, abs=1e-4)],
    }
    unavailable = load_evaluator(["sds", "vgg-cosine"], edge_case_images, "person").unavailable
    assert list(unavailable) == ["vgg-cosine"] and "no face" in unavailable["vgg-cosine"]


@pytest.mark.usefixtures("set_confidence")
def test_ims_vgg_embeds_first_opencv_face_or_whole_image(deepface, tmp_path):
    (tmp_path / ".deepface" / "weights" / "retinaface.pth").unlink()
    portrait = data.astronaut()[:256, 100:356][::2, ::2]  # too small for the eye detector
    cascade = cv2.CascadeClassifier(cv2.data.haarcascades + "haarcascade_frontalface_default.xml")
    [(left, top, width, height)] = cascade.detectMultiScale(portrait[..., ::-1].copy(), 1.1, 10)
    face = portrait[top : top + height, left : left + width]
    reference = Image.fromarray(face[::-1])  # inverted, so that the cascade finds no face
    evaluator = load_evaluator(["ims-vgg"], [reference], "person")
    network = deepface.build_model("VGG-Face").model.model.cpu()

    def compute_logits(pixels):
        square = deepface.preprocessing.resize_image(pixels[..., ::-1] / 255, (224, 224))
        features = network.embed(torch.from_numpy(square).permute(0, 3, 1, 2))
        return network.fc8.weight.flatten(1) @ features[0]

    with torch.no_grad():
        expected = measure_similarity(compute_logits(face), compute_logits(np.array(reference)))
    assert 0.6 < expected < 0.99
    scores = evaluator.score_images([Image.fromarray(portrait)])
    assert scores == {"ims-vgg": [pytest.approx(expected, abs=1e-4)]}


def test_missing_weights_name_their_directory(deepface, tmp_path, make_image, capfd):
    capfd.readouterr()
    unavailable = load_evaluator(["sds", "ims-vgg"], [make_image()], "person").unavailable
    assert "retinaface.pth" in unavailable["sds"]
    assert "vgg_face_weights.pth" in unavailable["ims-vgg"]
    assert str(tmp_path / ".deepface" / "weights") in unavailable["sds"]
    assert capfd.readouterr() == ("", "")
