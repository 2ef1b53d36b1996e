import io
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from face_models import FACE_SIDE, draw_portrait
from PIL import Image, JpegImagePlugin
from scipy.ndimage import gaussian_filter

from metacloak import mini
from metacloak.errors import InputError, ModelError
from metacloak.purifiers import autoencoding, pipeline, restoration
from metacloak.purifiers.autoencoding import choose_other_autoencoder
from metacloak.purifiers.pipeline import PurifierPipeline
from metacloak.purifiers.specs import PURIFIERS

MINI_PIPELINE = PurifierPipeline("mini", 64, "cpu", "lanczos")
FAST_PURIFIERS = [name for name in PURIFIERS if name != "diffusion"]


def purify_images(images, *chain, seed=0, purifiers=MINI_PIPELINE):
    return list(purifiers.iter_purified(images, chain, seed))


def purify_to_array(image, *chain, **options):
    return np.array(purify_images([image], *chain, **options)[0], dtype=float)


def make_noise_image(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


@pytest.fixture
def unmarked_model(tmp_path):
    """A copy of the miniature that counts as a real model."""
    ignore = shutil.ignore_patterns("metacloak.json")
    return shutil.copytree(mini.MODEL, tmp_path / "model", ignore=ignore)


@pytest.mark.parametrize("name", FAST_PURIFIERS)
def test_purifier_returns_rgb_for_every_mode_and_size(make_image, name):
    sizes = {"L": (16, 16), "LA": (70, 131), "RGB": (40, 16), "RGBA": (131, 70)}
    images = (make_image(*size).convert(mode) for mode, size in sizes.items())
    expected_sizes = {
        **dict.fromkeys(["social", "subtract", "grayscale"], sizes.values()),
        "crop": [(14, 14), (60, 111), (34, 14), (111, 60)],
        "face-crop": [(12, 12), (52, 52), (12, 12), (52, 52)],
        "jpeg-half": [(32, 32), (32, 59), (80, 32), (59, 32)],
    }.get(name, [(64, 64), (64, 119), (160, 64), (119, 64)])
    actual = [(image.mode, image.size) for image in purify_images(images, name)]
    assert actual == [("RGB", size) for size in expected_sizes]


@pytest.mark.parametrize("name", [name for name in FAST_PURIFIERS if name != "subtract"])
def test_purifier_moves_content_only_if_spec_changes_geometry(name):
    image = Image.open(mini.SAMPLES / "subject-1" / "1.png").convert("RGB").resize((72, 64))
    result = purify_images([image], name)[0].resize(image.size)
    luma_change = np.abs(np.array(result.convert("L"), float) - np.array(image.convert("L")))
    assert result.tobytes() != image.tobytes()
    assert (luma_change.mean() > 10) == PURIFIERS[name].changes_geometry


def test_empty_chain_keeps_pixels(make_image):
    assert np.array_equal(purify_to_array(make_image(200, 90)), make_image(200, 90))


def test_blur_matches_scipy():
    image = make_noise_image(80, 64)
    expected = gaussian_filter(np.array(image, float), 1.4, radius=3, axes=(0, 1), mode="mirror")
    assert np.abs(purify_to_array(image, "blur") - expected).max() < 0.51


@pytest.mark.parametrize(
    ("name", "first_step", "size"),
    [("jpeg", 8, (80, 64)), ("social", 10, (80, 64)), ("jpeg-half", 8, (40, 32))],
)
def test_compression_writes_jpeg_with_subsampled_chroma(monkeypatch, name, first_step, size):
    """The standard table starts with 16, and quality q scales it by (200 - 2q) / 100."""
    files, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: files.append(file) or open_image(file))
    result = purify_to_array(make_noise_image(80, 64), name)
    [written] = [open_image(io.BytesIO(file.getvalue())) for file in files]
    assert JpegImagePlugin.get_sampling(written) == 2  # 4:2:0
    assert (written.size, written.quantization[0][0]) == ((80, 64), first_step)
    assert np.array_equal(result, written.resize(size, Image.Resampling.LANCZOS))


@pytest.mark.parametrize(
    ("resolution", "size", "expected"),
    [
        (512, (4000, 3000), (1280, 960)),
        (768, (1500, 2000), (960, 1280)),
        (512, (300, 200), (300, 200)),
        (64, (400, 300), (160, 120)),
    ],
)
def test_social_limits_long_side(resolution, size, expected):
    purifiers = PurifierPipeline("mini", resolution)
    [result] = purify_images([Image.new("L", size)], "social", purifiers=purifiers)
    assert result.size == expected


def test_adverse_cleaner_removes_noise_and_keeps_edge():
    edge = np.full((64, 64, 3), 60.0)
    edge[:, 32:] = 190
    noise = np.random.default_rng(0).choice([-4, 4], edge.shape)
    error = (
        purify_to_array(Image.fromarray((edge + noise).astype(np.uint8)), "adverse-cleaner") - edge
    )
    assert np.abs(error).mean() < 0.5
    assert np.abs(error[:, 31:33]).max() <= 4


def test_grayscale_keeps_only_luma(make_image):
    luma = np.array(make_image()) @ [0.299, 0.587, 0.114]
    assert np.abs(purify_to_array(make_image(), "grayscale") - luma[..., None]).max() < 0.51


def test_vae_matches_other_miniature_in_diffusers(make_image):
    image = make_image(64, 64)
    batch = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    errors = []
    for directory in mini.SECOND, mini.MODEL:
        with torch.no_grad():
            decoded = AutoencoderKL.from_pretrained(directory / "vae")(batch).sample[0]
        expected = 127.5 * (decoded.clamp(-1, 1) + 1).permute(1, 2, 0).numpy()
        errors.append(np.abs(purify_to_array(image, "vae") - expected).mean())
    assert errors[0] < 0.8 and errors[1] > 2 * errors[0]


def test_choose_other_autoencoder_follows_model_family(unmarked_model, monkeypatch):
    names = ["mini", "mini2", str(mini.SECOND), str(unmarked_model)]
    assert list(map(choose_other_autoencoder, names)) == ["mini2", "mini", "mini", "sdxl-vae"]
    monkeypatch.setattr(autoencoding, "is_xl", lambda directory: directory == unmarked_model)
    assert choose_other_autoencoder(str(unmarked_model)) == "sd-vae"


@pytest.mark.filterwarnings("error")
def test_crop_takes_each_corner_above_pillow_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    image = make_noise_image(200, 100)
    pixels = np.array(image)
    corners = {pixels[y : y + 85, x : x + 170].tobytes() for y in (0, 15) for x in (0, 30)}
    assert {crop.tobytes() for crop in purify_images([image] * 20, "crop")} == corners


def test_face_crop_keeps_face_or_warns_and_keeps_center(
    monkeypatch, face_options, unmarked_model, caplog
):
    monkeypatch.setattr(pipeline, "FACE_DETECTOR", face_options["face_detector"])
    purifiers = PurifierPipeline(str(unmarked_model), 64)
    images = [draw_portrait([(96, 64)]), draw_portrait([(0, 0)]), draw_portrait([])]
    crops = purify_images(images, "face-crop", purifiers=purifiers)
    side = round(1.3 * FACE_SIDE)
    boxes = [(60, 28, 60 + side, 28 + side), (0, 0, side, side), (56, 24, 200, 168)]
    assert crops == [image.crop(box) for image, box in zip(images, boxes, strict=True)]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_face_crop_rejects_missing_detector_and_object_class(monkeypatch, unmarked_model):
    monkeypatch.setattr(pipeline, "FACE_DETECTOR", "./absent")
    with pytest.raises(ModelError, match=r"absent.*other than face-crop") as error:
        PurifierPipeline(str(unmarked_model), 64).verify_models(("face-crop",))
    assert "face_detector" not in str(error.value)
    with pytest.raises(InputError, match="'dog'"):
        replace(MINI_PIPELINE, class_name="dog").verify_models(("face-crop",))


def test_chain_runs_from_left_to_right():
    image = make_noise_image(80, 64)
    [compressed] = purify_images([image], "jpeg")
    result = purify_to_array(image, "jpeg", "sr")
    assert np.array_equal(result, purify_to_array(compressed, "sr"))
    assert not np.array_equal(result, purify_to_array(image, "sr", "jpeg"))


@pytest.mark.parametrize("name", ["tvm", "noisy-upscale", "diffusion"])
def test_random_purifier_depends_only_on_seed(monkeypatch, name):
    monkeypatch.setattr(restoration, "DIFFUSION_STEP_COUNT", 10)
    image, rng_state = make_noise_image(67, 64), torch.get_rng_state()
    first = purify_to_array(image, name)
    assert first.shape == (64, 67, 3)
    assert np.array_equal(first, purify_to_array(image, name))
    assert not np.array_equal(first, purify_to_array(image, name, seed=1))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_noise_depends_on_index_and_not_on_earlier_images():
    def measure_noise(level, first_size):
        images = [Image.new("L", size, level) for size in (first_size, (64, 64), (64, 64))]
        return np.array(purify_images(images, "noisy-upscale")[1:], dtype=float) - level

    clean, protected = measure_noise(120, (64, 64)), measure_noise(131, (100, 64))
    assert np.abs(clean - protected).max() <= 1
    assert np.abs(clean[0] - clean[1]).mean() > 5


def test_pipeline_releases_model(monkeypatch, make_image):
    references, load_model = [], pipeline.load_model

    def load_tracked_model(*arguments):
        model = load_model(*arguments)
        references.extend(map(weakref.ref, (model.unet, model.vae, model.text_encoder)))
        return model

    monkeypatch.setattr(pipeline, "load_model", load_tracked_model)
    monkeypatch.setattr(restoration, "DIFFUSION_STEP_COUNT", 10)
    purify_images([make_image()], "diffusion")
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("name", [name for name in PURIFIERS if name != "face-crop"])
def test_verify_models_loads_only_what_chain_uses(tmp_path, name):
    purifiers = PurifierPipeline(str(tmp_path / "no-model"), 64, "cpu", str(tmp_path / "no-sr"))
    spec = PURIFIERS[name]
    if spec.uses_upscaler or spec.uses_model or spec.uses_autoencoder:
        with pytest.raises(ModelError, match="no-sr" if spec.uses_upscaler else "no-model"):
            purifiers.verify_models(("jpeg", name))
    else:
        purifiers.verify_models((name,))


def test_cache_key_fields_separate_definitions():
    with_network = replace(MINI_PIPELINE, upscaler="owner/upscaler")
    assert MINI_PIPELINE.get_cache_key_fields(("sr", "tvm")) == []
    assert with_network.get_cache_key_fields(("jpeg", "noisy-upscale", "diffusion")) == []
    fields = [
        [],
        with_network.get_cache_key_fields(("sr",)),
        replace(with_network, class_name="dog").get_cache_key_fields(("tvm",)),
        MINI_PIPELINE.get_cache_key_fields(("vae",)),
        replace(MINI_PIPELINE, model_name="mini2").get_cache_key_fields(("vae",)),
        MINI_PIPELINE.get_cache_key_fields(("face-crop",)),
    ]
    assert len(set(map(repr, fields))) == len(fields)
