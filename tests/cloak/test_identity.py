import json

import cv2
import numpy as np
import pytest
import torch
from face_models import FACE_SIDE, draw_portrait
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from typer.testing import CliRunner

import metacloak
from metacloak import PRESETS, InputError
from metacloak.cli.main import app
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.face_analysis import compute_owner_embeddings
from metacloak.cloak.skin import estimate_skin_mask
from metacloak.faces.alignment import compute_alignment, crop_aligned
from metacloak.faces.detection import load_face_detector
from metacloak.faces.face import Face
from metacloak.mini.portraits import subject
from metacloak.protection import checkpoint

TWO_MARKERS = (32, 64), (192, 96)


def compute_delta(original, protected):
    return np.asarray(protected, int) - np.asarray(original)


@pytest.fixture
def measure_cosines(face_options):
    """Compare each face before and after protection, with OpenCV's pipeline alone."""

    def measure(original, protected):
        detector = cv2.FaceDetectorYN.create(face_options["face_detector"], "", original.size)
        recognizer = cv2.FaceRecognizerSF.create(face_options["face_model"], "")
        images = [np.asarray(image)[..., ::-1].copy() for image in (original, protected)]
        return [
            recognizer.match(*(recognizer.feature(recognizer.alignCrop(i, row)) for i in images))
            for row in detector.detect(images[0])[1]
        ]

    return measure


def test_instant_moves_every_face_and_nothing_else(face_options, measure_cosines):
    image = draw_portrait(TWO_MARKERS, (320, 256))
    (result,) = metacloak.protect(image, preset="instant", radius=30, seed=0, **face_options).photos
    delta = compute_delta(image, result.image)
    assert result.faces == 2 and 15 < np.abs(delta).max() <= 30
    assert not delta[200:].any() and not delta[:, 115:140].any()
    is_unclipped = ~np.isin(result.image, (0, 255)).any(2)
    assert not np.ptp(delta[is_unclipped], axis=1).any()  # brightness only
    control = Image.fromarray((image + np.roll(delta, 9, 0)).clip(0, 255).astype("B"))
    for cosine, control_cosine in zip(
        measure_cosines(image, result.image), measure_cosines(image, control), strict=True
    ):
        assert 1 - cosine > 1.2 * (1 - control_cosine)
    assert result.distortion.psnr == pytest.approx(
        peak_signal_noise_ratio(np.asarray(image), np.asarray(result.image))
    )


@pytest.mark.parametrize("scale", [0.5, 1, 5])
def test_rendered_canvas_matches_written_face(face_options, scale):
    image = draw_portrait()
    (face,) = load_face_detector(face_options["face_detector"])(image)
    image = image.resize((round(256 * scale), round(192 * scale)))
    landmarks = tuple((scale * x, scale * y) for x, y in face.landmarks)
    face = Face(*(scale * value for value in face[:3]), landmarks)
    perturbation = AdditivePerturbation(image, 112, PRESETS["instant"].settings, [face])
    (layer,) = perturbation.face_perturbations
    coordinates = torch.linspace(0, 20, layer.delta.shape[-1])
    layer.delta.data[0] = 11 * coordinates.sin() * coordinates.cos()[:, None]
    rendered = (layer.render_canvas() - layer.clean).detach()[1, 24:136, 16:128].numpy()
    before, after = (
        crop_aligned(item, compute_alignment(face))
        for item in (image, perturbation.apply_to_image(image))
    )
    assert np.linalg.norm((after - before)[..., 1] - rendered) < 0.25 * np.linalg.norm(rendered)


def test_close_up_stays_above_40_decibels(face_options):
    close_up = draw_portrait([(32, 32)], (96, 96))
    (result,) = metacloak.protect(close_up, preset="instant", seed=0, **face_options).photos
    assert 39.5 < result.distortion.psnr < 42


def test_faces_of_one_person_share_one_owner_embedding():
    generator = torch.Generator().manual_seed(0)
    people, labels = torch.randn(3, 128, generator=generator), torch.tensor([0, 1, 0, 2, 1, 0])
    noisy = people[labels] + 0.7 * torch.randn(6, 128, generator=generator)
    embeddings = noisy / noisy.norm(dim=1, keepdim=True)
    for owner, label in zip(compute_owner_embeddings(embeddings), labels, strict=True):
        expected = embeddings[labels == label].mean(0)
        torch.testing.assert_close(owner, expected / expected.norm())


def test_instant_declines_image_without_face(face_options, tmp_path):
    (inputs := tmp_path / "in").mkdir()
    draw_portrait().save(inputs / "face.png")
    draw_portrait(markers=(), seed=1).save(inputs / "wall.png")
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in face_options.items()]
    flags += ["--preset=instant", "--steps=3", "--json", "-o", str(tmp_path / "out")]
    record = json.loads(CliRunner().invoke(app, ["protect", str(inputs), *flags]).stdout)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["face.png"]
    (declined,) = record["not_protected"]
    assert declined["path"].endswith("wall.png") and "laptop" in declined["reason"]
    assert not record["face_map"].startswith(str(tmp_path / "out"))
    face_map = np.asarray(Image.open(record["face_map"]), int)
    box_columns = np.flatnonzero((face_map[..., 1] - face_map[..., 0] > 100).sum(0) > 50)
    expected_columns = (112 + np.array([-FACE_SIDE, FACE_SIDE]) / 2) * 400 / 256
    assert box_columns[[0, -1]] == pytest.approx(expected_columns, abs=3)
    assert CliRunner().invoke(app, ["protect", str(inputs / "wall.png"), *flags]).exit_code == 1


def test_laptop_resumes_exactly_within_radius(face_options, tmp_path, monkeypatch):
    image = draw_portrait()
    options = {"preset": "laptop", "model": "mini", "steps": 12, "seed": 0} | face_options
    expected = metacloak.protect(image, **options).photos[0].image
    delta = np.abs(compute_delta(image, expected))
    assert delta.max() <= 11 and delta[160:].mean() > 1.5

    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda _: True)
    events = metacloak.iter_protect(image, tmp_path, **options)
    crafting_events = (event for event in events if event.stage == "crafting")
    for _ in range(7):  # within the first round's face steps
        next(crafting_events)
    events.close()
    notices = []
    resumed = metacloak.protect(image, tmp_path, on_progress=notices.append, **options)
    assert any("Resuming" in (event.notice or "") for event in notices)
    assert resumed.photos[0].image.tobytes() == expected.tobytes()


def test_declined_image_keeps_checkpoint_of_other_preset(
    face_options, tmp_path, monkeypatch, cache
):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda _: True)
    image = draw_portrait(markers=())
    events = metacloak.iter_protect(image, tmp_path, preset="laptop", model="mini", **face_options)
    next(event for event in events if event.stage == "crafting")
    events.close()
    assert not metacloak.protect(image, tmp_path, preset="instant", **face_options).photos
    assert list(cache.glob("checkpoints-1/*.safetensors"))


def test_laptop_loads_no_face_model_for_object():
    options = {"preset": "laptop", "model": "mini", "steps": 3, "class_name": "dog"}
    result = metacloak.protect(draw_portrait(), face_detector="./absent", **options)
    assert list(result.settings.terms) == ["shift"] and result.photos[0].faces is None
    assert any("faces are not cloaked" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "instant", "class_name": "dog"}, "preset laptop"),
        ({"preset": "instant", "model": "sd15"}, "takes no `model`"),
        ({"preset": "laptop", "face_detector": "haar"}, "landmarks"),
        ({"preset": "laptop", "method": "aspl"}, "takes no `method`"),
        ({"preset": "paper", "face_model": "a.onnx"}, "identity objective is enabled"),
        ({"visibility": "faint"}, "low.*medium.*high"),
        ({"visibility": "low", "radius": 3}, "cannot be combined"),
    ],
)
def test_conflicting_options_are_rejected(options, cause):
    with pytest.raises(InputError, match=cause):
        metacloak.protect(draw_portrait(), **options)


@pytest.mark.parametrize("preset", ["instant", "laptop"])
def test_visibility_orders_distortion(face_options, preset):
    options = {"preset": preset, "steps": 6, "seed": 0} | face_options
    options |= {"model": "mini"} if preset == "laptop" else {}
    low, medium, high = (
        metacloak.protect(draw_portrait(), visibility=level, **options).photos[0].distortion.psnr
        for level in ("low", "medium", "high")
    )
    assert low > medium + 1.5 > high + 3


@pytest.mark.parametrize("skin_color", [(235, 195, 175), (95, 60, 45)])
def test_skin_mask_covers_face_and_body_of_any_tone(skin_color):
    frame = torch.tensor([70, 110, 160]).view(3, 1, 1).repeat(1, 200, 200) / 255
    frame[:, 40:80, 80:120] = frame[:, 120:, 50:150] = torch.tensor(skin_color).view(3, 1, 1) / 255
    mask = estimate_skin_mask(frame, [Face(200, 120, 80)], 0.5)[0]
    assert mask[60, 100] == mask[180, 60] == 1
    assert mask[100, 100] == mask[10, 10] == 0


def test_portrait_objective_lowers_score_of_independent_judge():
    original, *references = subject(1, 4)
    settings = {"objective": "portrait-identity", "objectives.shift.weight": 0}
    options = {"model": "mini", "method": "advdm", "steps": 20, "seed": 0, "settings": settings}
    protected = metacloak.protect(original, **options).photos[0].image
    delta = compute_delta(original, protected)
    control = Image.fromarray((original + delta[::-1]).clip(0, 255).astype("B"))
    rating = metacloak.score([protected, control], references, metrics="mini-identity")
    protected_score, control_score = rating.scores["mini-identity"]
    assert protected_score < control_score - 0.03
