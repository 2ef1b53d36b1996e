import io

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.data import astronaut

from metacloak.cloak.jpeg_simulation import simulate_jpeg, simulate_output_encoding
from metacloak.imaging.transforms import image_to_tensor
from metacloak.imaging.writer import FORMATS


@pytest.fixture(scope="module")
def cloaked_image():
    """A real portrait with noise, of a size that is not a whole number of blocks."""
    pixels = astronaut()[60:166, 170:288]
    noise = np.random.default_rng(0).integers(-11, 12, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:4:4"])
def test_simulate_jpeg_matches_pillow(cloaked_image, subsampling):
    qualities, pixels = [20, 60, 75, 95], image_to_tensor(cloaked_image)
    outputs = simulate_jpeg(pixels.expand(4, -1, -1, -1), qualities, subsampling == "4:2:0")
    for quality, output in zip(qualities, outputs, strict=True):
        file = io.BytesIO()
        cloaked_image.save(file, "JPEG", quality=quality, subsampling=subsampling)
        expected = image_to_tensor(Image.open(file))
        # A coefficient near a rounding boundary can differ by one step from libjpeg's.
        assert (output - expected).norm() < (0.2 if quality < 90 else 0.4) * (
            pixels - expected
        ).norm()


@pytest.mark.parametrize(("color", "gain"), [((1, 1, 1), 1), ((1, -0.299 / 0.587, 0), 0)])
def test_simulate_jpeg_gradient_drops_only_fine_chroma(make_image, color, gain):
    checkerboard = (-1.0) ** (torch.arange(64)[:, None] + torch.arange(80))
    change = torch.tensor(color).view(1, 3, 1, 1) * checkerboard
    _, response = torch.autograd.functional.jvp(
        lambda images: simulate_jpeg(images, [60]), image_to_tensor(make_image())[None], change
    )
    torch.testing.assert_close(response, gain * change)


@pytest.mark.parametrize(("name", "max_error_fraction"), [("jpeg", 0.3), ("webp", 0.75)])
def test_simulate_output_encoding_predicts_the_file(cloaked_image, name, max_error_fraction):
    pixels = image_to_tensor(cloaked_image)
    expected = image_to_tensor(Image.open(io.BytesIO(FORMATS[name].encode(cloaked_image))))
    (output,) = simulate_output_encoding(pixels[None], name, 92, scale=1)
    assert (output - expected).norm() < max_error_fraction * (pixels - expected).norm()
