import numpy as np
import pytest
from PIL import Image, ImageFilter
from skimage import data

from metacloak.checking.retention import measure_retention
from metacloak.checking.treatment import is_aligned, read_with_control
from metacloak.imaging.reader import InputImage

ORIGINAL = Image.fromarray(data.astronaut()).reduce(2).point(lambda value: 20 + value * 0.8)


def add_cloak(fraction, seed=0):
    coarse = np.random.default_rng(seed).choice([-8.0, 8.0], (64, 64))
    cloak = np.kron(coarse, np.ones((4, 4)))[..., None]
    return Image.fromarray((ORIGINAL + fraction * cloak).round().astype(np.uint8))


def save_and_read(image, path, **options):
    image.save(path, **options)
    return read_with_control(InputImage(path, path.name), ORIGINAL)


@pytest.mark.parametrize("fraction", [0.25, 0.5, 1])
def test_retention_recovers_known_fraction(tmp_path, fraction):
    written = save_and_read(add_cloak(1), tmp_path / "written.png")
    copy = save_and_read(add_cloak(fraction), tmp_path / "copy.jpg", quality=90)
    assert measure_retention(ORIGINAL, written, copy).fraction == pytest.approx(fraction, abs=0.03)


@pytest.mark.parametrize("written_name", ["written.png", "written.jpg", "written.webp"])
@pytest.mark.parametrize("copy_name", ["copy.jpg", "copy.webp", "copy.avif"])
def test_codec_noise_is_not_reported_as_cloak(tmp_path, written_name, copy_name):
    written = save_and_read(add_cloak(1), tmp_path / written_name, quality=75)
    fractions = []
    for source in ORIGINAL, add_cloak(1, seed=1), add_cloak(1):
        edited = source.resize((200, 200), Image.Resampling.BILINEAR).filter(ImageFilter.SHARPEN)
        copy = save_and_read(edited, tmp_path / copy_name, quality=50)
        fractions.append(measure_retention(ORIGINAL, written, copy).get_reported_fraction())
    assert fractions[:2] == [0, 0] and fractions[2] > 0.4


def test_alignment_accepts_resize_and_rejects_crop():
    assert is_aligned(add_cloak(1).resize((131, 131)), ORIGINAL)
    assert not is_aligned(add_cloak(1).crop((4, 4, 252, 252)), ORIGINAL)
