import math

import kornia
import numpy as np
import pytest
import torch
from PIL import Image

from metacloak.errors import InputError
from metacloak.imaging.distortion import measure_largest_change, measure_psnr, measure_ssim


def add_noise(image, sigma, seed=0):
    noise = np.random.default_rng(seed).normal(0, sigma, np.shape(image))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def convert_to_batch(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].double() / 255


@pytest.mark.parametrize("size", [(1, 1), (5, 300), (140, 129)])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_measures_match_closed_forms_on_uniform_images(mode, size):
    a, b = (Image.new("L", size, level).convert(mode) for level in (100, 111))
    assert measure_psnr(a, b) == pytest.approx(20 * math.log10(255 / 11))
    assert measure_largest_change(a, b) == measure_largest_change(b, a) == 11
    assert measure_ssim(a, b) == pytest.approx(1 - 11**2 / (100**2 + 111**2 + 2.55**2), abs=1e-5)
    assert (measure_psnr(a, a), measure_largest_change(a, a), measure_ssim(a, a)) == (None, 0, 1)


@pytest.mark.parametrize("sigma", [3, 80])
def test_measures_match_kornia_across_tiles(make_image, sigma):
    a = add_noise(make_image(300, 139), 5, seed=1)
    b = add_noise(a, sigma)
    x, y = convert_to_batch(a), convert_to_batch(b)
    expected = kornia.metrics.ssim(x, y, 11, padding="valid").mean().item()
    assert measure_ssim(a, b) == pytest.approx(expected, abs=1e-5)
    assert measure_psnr(a, b) == pytest.approx(kornia.metrics.psnr(x, y, 1).item())


def test_measures_include_last_pixel():
    a = Image.new("RGB", (4000, 3000))
    b = a.copy()
    b.putpixel((3999, 2999), (0, 0, 255))
    assert measure_largest_change(a, b) == 255
    assert measure_psnr(a, b) == pytest.approx(10 * math.log10(36e6))


@pytest.mark.parametrize("measure", [measure_psnr, measure_ssim, measure_largest_change])
def test_measures_reject_different_sizes(measure, make_image):
    with pytest.raises(InputError, match="80x64 and 64x80"):
        measure(make_image(80, 64), make_image(64, 80))
