import cv2
import numpy as np
import pytest
import torch
from face_models import FACE_SIDE, build_recognizer, draw_portrait
from hub_server import serve_hub
from onnx.reference import ReferenceEvaluator
from PIL import Image, ImageDraw

from metacloak import ModelError
from metacloak.faces import detection, onnx_network
from metacloak.faces.alignment import compute_alignment, crop_aligned
from metacloak.faces.detection import load_face_detector
from metacloak.faces.face import Face
from metacloak.faces.onnx_network import OnnxNetwork
from metacloak.faces.recognition import FaceRecognizer

CPU = torch.device("cpu")


def test_network_matches_onnx_reference_for_each_batch_row():
    model = build_recognizer()
    batch = 255 * torch.rand(3, 3, 112, 112, generator=torch.Generator().manual_seed(0))
    expected = [ReferenceEvaluator(model).run(None, {"input": x[None].numpy()})[0] for x in batch]
    actual = OnnxNetwork(model.SerializeToString(), CPU)(batch)
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-3)


@pytest.mark.parametrize(("angle", "scale"), [(0, 1), (0.5, 0.8), (-0.3, 1.2)])
def test_alignment_matches_opencv(face_options, angle, scale):
    image = draw_portrait(markers=())
    offsets = np.array([-17 - 12j, 18 - 11j, 1 + 8j, -14 + 27j, 13 + 28j])
    points = 128 + 96j + offsets * scale * np.exp(1j * angle)
    landmarks = np.column_stack([points.real, points.imag])
    face = Face(128, 96, 80, tuple(map(tuple, landmarks + 0.5)))
    reference = cv2.FaceRecognizerSF.create(face_options["face_model"], "")
    expected = reference.alignCrop(np.asarray(image), np.r_[[0] * 4, landmarks.flat].astype("f4"))
    assert np.abs(crop_aligned(image, compute_alignment(face)) - expected).mean() < 0.6


@pytest.mark.parametrize("factor", [1, 4])
def test_detector_reports_each_face_once_in_image_coordinates(face_options, factor):
    image = draw_portrait([(64, 64), (192, 160)], (320, 320)).resize((320 * factor,) * 2)
    image = image if factor == 1 else image.resize((2000, 2000))
    faces = sorted(load_face_detector(face_options["face_detector"])(image))
    scale = image.width / 320
    centers = np.array([(80, 80), (208, 176)]) * scale
    distances = [np.hypot(*(centers - (face.x, face.y)).T) for face in faces]
    assert {int(d.argmin()) for d in distances} == {0, 1}
    assert max(d.min() for d in distances) < 20 * scale
    if factor == 1:
        assert [face[:3] for face in faces] == [pytest.approx((*c, FACE_SIDE)) for c in centers]
        assert faces[0].landmarks[0] == pytest.approx((80 - 17, 80 - 12))


class UprightOnlyNetwork:
    """Like YuNet, reports upright landmarks for any face, and scores an upright face highest.

    A face is a red disc for the brow and a blue one for the chin.
    """

    def setInputSize(self, size):
        pass

    def detect(self, pixels):
        brow, chin = (np.argwhere(pixels[..., channel] > 128).mean(0)[::-1] for channel in (2, 0))
        center, length = (brow + chin) / 2, np.linalg.norm(chin - brow)
        landmarks = center + length / 40 * np.array(
            [(-17, -20), (17, -20), (0, 0), (-14, 20), (14, 20)]
        )
        score = 0.85 + 0.1 * (chin - brow)[1] / length
        return 1, np.array([[*(center - length), 2 * length, 2 * length, *landmarks.flat, score]])


@pytest.mark.parametrize("degrees", [0, 45, 90, 180, 270])
def test_landmarks_follow_rotated_face(degrees):
    image = Image.new("RGB", (400, 300))
    down = np.array([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    brow, chin = (250, 120) - 25 * down, (250, 120) + 25 * down
    ImageDraw.Draw(image).circle(brow.tolist(), 12, "red")
    ImageDraw.Draw(image).circle(chin.tolist(), 12, "blue")
    (face,) = detection._detect_faces(UprightOnlyNetwork(), image)
    assert np.mean(face.landmarks[:2], 0) == pytest.approx(brow, abs=4)
    assert np.mean(face.landmarks[3:], 0) == pytest.approx(chin, abs=4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (build_recognizer(activation="Tanh").SerializeToString(), "operator Tanh"),
        (build_recognizer(side=96).SerializeToString(), r"\[1, 3, 112, 112\], got \[1, 3, 96"),
        (b"<html>Not found</html>", "cannot be loaded"),
    ],
    ids=["operator", "shape", "html"],
)
def test_recognizer_rejects_unusable_file(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        FaceRecognizer(str(tmp_path / "model.onnx"), CPU)


def test_recognizer_rejects_output_that_differs_from_opencv(face_options, monkeypatch):
    monkeypatch.setitem(onnx_network._OPERATORS, "PRelu", lambda _, x, slope: x)
    with pytest.raises(ModelError, match=r"differs from cv2\.FaceRecognizerSF"):
        FaceRecognizer(face_options["face_model"], CPU)


def test_detector_rejects_recognizer_file(face_options):
    with pytest.raises(ModelError, match="face detector"):
        load_face_detector(face_options["face_model"])


@pytest.mark.parametrize(
    ("name", "repository", "file_name"),
    [
        ("sface", "opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx"),
        ("owner/repo", "owner/repo", "only.onnx"),
        ("owner/repo/chosen.onnx", "owner/repo", "chosen.onnx"),
    ],
)
def test_recognizer_loads_from_hub(tmp_path, monkeypatch, name, repository, file_name):
    files = {file_name: build_recognizer().SerializeToString()}
    if file_name != "only.onnx":
        files["quantized.onnx"] = b"unused"
    with serve_hub(tmp_path, monkeypatch) as server:
        server.add_commit(repository, files)
        FaceRecognizer(name, CPU)
        assert server.list_downloads() == [file_name]
        server.requests.clear()
        recognizer = FaceRecognizer(name, CPU)
        assert not server.requests
    assert recognizer.embed_aligned(torch.zeros(1, 3, 112, 112)).shape == (1, 32)


def test_ambiguous_repository_is_rejected_before_download(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        server.add_commit("owner/repo", {"a.onnx": b"a", "b.onnx": b"b"})
        with pytest.raises(ModelError, match="found 2"):
            FaceRecognizer("owner/repo", CPU)
        assert not server.list_downloads()


@pytest.mark.parametrize("name", ["absent.onnx", "./absent", "models/absent.onnx"])
def test_missing_file_is_not_taken_for_hub_id(name):
    with pytest.raises(ModelError, match="no such file"):
        FaceRecognizer(name, CPU)
