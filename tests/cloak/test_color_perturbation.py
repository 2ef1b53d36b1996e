import numpy as np
import pytest
import torch
from PIL import Image
from skimage.color import luv2rgb, rgb2luv

from metacloak import Settings
from metacloak.cloak.batch import Window
from metacloak.cloak.color_perturbation import ColorBatch, ColorPerturbation

CPU = torch.device("cpu")
LUV_RANGES = np.array([100, 200, 200])


def make_color_cube_image():
    values = np.r_[0:8, 8:255:13, 255].astype(np.uint8)
    cube = np.stack(np.meshgrid(values, values, values), -1)
    return Image.fromarray(cube.reshape(4 * len(values), -1, 3))


def make_saturated_perturbation(image, bound):
    """Return a perturbation whose every table entry is at a random one of its limits."""
    perturbation = ColorPerturbation(image, 64, Settings(colour_bound=bound))
    perturbation.initialize_uniform(1e6, torch.Generator().manual_seed(0))
    return perturbation


@pytest.mark.parametrize("bound", [0.06, 0.10])
@pytest.mark.parametrize("signs", [None, (1, 1, 1), (-1, -1, -1), (-1, 1, -1)])
def test_apply_to_image_stays_within_color_bound(bound, signs):
    image = make_color_cube_image()
    perturbation = make_saturated_perturbation(image, bound)
    if signs:
        perturbation.delta.data = perturbation.high * torch.tensor(signs).view(3, 1, 1, 1)
    shifts = np.abs(rgb2luv(perturbation.apply_to_image(image)) - rgb2luv(image)) / LUV_RANGES
    assert bound / 2 < shifts.max() < bound + 2e-4
    batch = ColorBatch([perturbation], CPU)
    batch.render_windows([Window(0, 0, offset) for offset in (0, 48)]).sum().backward()
    assert batch.delta.grad.isfinite().all()


def test_constant_table_is_a_shift_in_luv():
    image = Image.fromarray(np.random.default_rng(0).integers(90, 180, (64, 64, 3), dtype=np.uint8))
    perturbation, shift = make_saturated_perturbation(image, 0.06), np.array([0.03, -0.02, 0.04])
    perturbation.delta.data[:] = 255 * torch.tensor(shift).view(3, 1, 1, 1)
    expected = 255 * luv2rgb(rgb2luv(image) + shift * LUV_RANGES)
    assert np.abs(perturbation.apply_to_image(image) - expected).max() < 0.6
    (window,) = ColorBatch([perturbation], CPU).render_windows([Window(0, 0)]).detach()
    assert np.abs(255 * window.permute(1, 2, 0).numpy() - expected).max() < 0.1


def test_smooth_image_stays_smooth():
    ramp = np.linspace([40, 60, 200], [230, 190, 60], 190).round().astype(np.uint8)
    image = Image.fromarray(np.tile(ramp, (20, 1, 1)))
    protected = np.asarray(make_saturated_perturbation(image, 0.1).apply_to_image(image), int)
    assert (protected == protected[0]).all()
    assert np.abs(np.diff(protected[0], axis=0)).max() <= 6


@pytest.mark.parametrize("mode", ["L", "LA", "RGB"])
def test_gray_image_stays_gray(make_image, mode):
    image = make_image().convert("L").convert(mode)
    protected = make_saturated_perturbation(image, 0.1).apply_to_image(image)
    assert protected.mode == mode and protected.tobytes() != image.tobytes()
    assert np.ptp(np.asarray(protected.convert("RGB")), axis=-1).max() == 0
