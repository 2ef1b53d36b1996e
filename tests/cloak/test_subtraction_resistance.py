"""The written output against the purifier `subtract`, and the parts of that defense."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.fft import dct

from metacloak import PRESETS
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.batch import Window
from metacloak.cloak.lattice import MAX_STEP, detect_lattice
from metacloak.cloak.upsampling import make_upsampling_matrix
from metacloak.errors import InputError
from metacloak.faces.face import Face
from metacloak.imaging.transforms import compress_jpeg
from metacloak.purifiers import subtraction

FACE = Face(110, 110, 130, ((80, 80), (140, 84), (108, 114), (81, 146), (131, 150)))


@pytest.fixture
def make_noisy_image(make_image):
    def make_noisy_image(side=192, noise=2):
        sensor_noise = np.random.default_rng(0).normal(0, noise, (side, side, 3))
        return Image.fromarray(
            (make_image(side, side) + sensor_noise).clip(0, 255).astype(np.uint8)
        )

    return make_noisy_image


def make_perturbation(original, resolution=64):
    perturbation = AdditivePerturbation(original, resolution, PRESETS["standard"].settings)
    perturbation.delta.data.uniform_(-11, 11, generator=torch.Generator().manual_seed(0))
    return perturbation


def compute_difference(modified, original):
    resized = [
        np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR), int)
        for image in (modified, original)
    ]
    return resized[0] - resized[1]


def compute_projection(values, direction):
    return (values * direction).sum() / (direction * direction).sum()


def measure_survival(protected, original):
    purified = subtraction.subtract_cloak(protected, 64)
    return compute_projection(
        *(compute_difference(image, original) for image in (purified, protected))
    )


@pytest.mark.parametrize("quality", [None, 92])
def test_subtract_removes_interpolated_pattern_but_not_written_cloak(make_noisy_image, quality):
    original = compress_jpeg(make_noisy_image(), quality) if quality else make_noisy_image()
    perturbation, matrix = make_perturbation(original), subtraction.make_smoothstep_matrix(64, 192)
    delta = (matrix @ perturbation.delta.data @ matrix.T).round().permute(1, 2, 0).numpy()
    interpolated = Image.fromarray((original + delta).clip(0, 255).astype(np.uint8))
    protected = perturbation.apply_to_image(original)
    assert measure_survival(interpolated, original) < 0.6
    assert measure_survival(protected, original) > 0.8
    gain = compute_projection(
        *(compute_difference(image, original) for image in (protected, interpolated))
    )
    assert gain > 0.95
    batch = AdditiveBatch([perturbation], torch.device("cpu"))
    windows = batch.render_windows([Window(0, 0)]).detach()
    rendered = 255 * (windows[0] - perturbation.full_region.clean)
    written = compute_difference(protected, original)
    assert compute_projection(written, rendered.permute(1, 2, 0).numpy()) == pytest.approx(
        1, abs=0.05
    )


def test_subtract_rejects_oversized_image():
    with pytest.raises(InputError, match="got 5000 x 4000"):
        subtraction.subtract_cloak(Image.new("1", (5000, 4000)), 512)


def test_upsampling_has_no_harmonics():
    values = torch.randn(64, generator=torch.Generator().manual_seed(0))
    power = dct((make_upsampling_matrix(64, 384) @ values).numpy()) ** 2
    assert power[80:].sum() < 1e-4 * power.sum()


@pytest.mark.parametrize(("subsampling", "factors"), [(0, (1, 1)), (1, (1, 2)), (2, (2, 2))])
def test_detect_lattice_matches_header_of_cropped_jpeg(make_noisy_image, subsampling, factors):
    file = io.BytesIO()
    make_noisy_image(256, 12).save(file, "JPEG", quality=90, subsampling=subsampling)
    source = Image.open(file)
    lattice = detect_lattice(source.crop((3, 13, 256, 256)))
    assert lattice.factors == factors
    assert (lattice.offset[0] % (8 * factors[0]), lattice.offset[1]) == (3, 8 * factors[1] - 3)
    is_detected = lattice.luma_steps < MAX_STEP
    assert (lattice.luma_steps == torch.tensor(source.quantization[0]))[is_detected].sum() > 50


def test_uncompressed_image_at_model_size_gets_exactly_the_pattern(make_noisy_image):
    original = make_noisy_image(64)
    perturbation = make_perturbation(original)
    expected = original + perturbation.delta.data.round().permute(1, 2, 0).numpy()
    assert np.array_equal(perturbation.apply_to_image(original), expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_requantized_output_is_bounded_deterministic_and_zero_for_zero(make_noisy_image, mode):
    original = compress_jpeg(make_noisy_image(200, 6).convert(mode), 80).crop((5, 2, 200, 190))
    assert detect_lattice(original)
    perturbation = make_perturbation(original)
    protected = perturbation.apply_to_image(original)
    assert np.abs(np.asarray(protected, int) - np.asarray(original)).max() == 11
    assert np.array_equal(make_perturbation(original).apply_to_image(original), protected)
    perturbation.delta.data.zero_()
    assert np.array_equal(perturbation.apply_to_image(original), original)


def test_requantized_face_pattern_stays_near_the_face(make_noisy_image):
    original = compress_jpeg(make_noisy_image(320, 6), 80)
    perturbation = AdditivePerturbation(original, 64, PRESETS["instant"].settings, [FACE])
    perturbation.face_perturbations[0].initialize_uniform(11, torch.Generator().manual_seed(0))
    change = np.asarray(perturbation.apply_to_image(original), int) - np.asarray(original)
    assert change[60:160, 60:160].std() > 1
    assert not change[240:].any() and not change[:, 240:].any()
