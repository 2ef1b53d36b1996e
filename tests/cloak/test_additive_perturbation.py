import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from metacloak import PRESETS
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.batch import Window

CPU = torch.device("cpu")


def make_saturated_perturbation(image, radius=11, resolution=64, preset="paper"):
    """Return a perturbation after one large step in a random direction."""
    settings = PRESETS[preset].settings.apply_overrides({"radius": radius})
    perturbation = AdditivePerturbation(image, resolution, settings)
    batch = AdditiveBatch([perturbation], CPU)
    direction = torch.randn(batch.delta.shape, generator=torch.Generator().manual_seed(0))
    batch.apply_pgd_step(direction, 1000)
    batch.store()
    return perturbation


def render_window(perturbation, offset=0):
    """Return a window of the full region, as an HWC array in grey levels."""
    (window,) = AdditiveBatch([perturbation], CPU).render_windows([Window(0, 0, offset)])
    return 255 * window.detach().permute(1, 2, 0).numpy()


@given(
    st.integers(16, 160),
    st.integers(16, 160),
    st.sampled_from(["L", "LA", "RGB", "RGBA"]),
    st.integers(1, 60),
    st.sampled_from(["standard", "paper"]),
)
def test_apply_to_image_stays_within_radius(width, height, mode, radius, preset):
    noise = np.random.default_rng(width).integers(1, 256, (height, width, 4), dtype=np.uint8)
    image = Image.fromarray(noise).convert(mode)
    protected = make_saturated_perturbation(image, radius, 32, preset).apply_to_image(image)
    assert (protected.size, protected.mode) == (image.size, mode)
    change = np.asarray(protected, int) - np.asarray(image, int)
    assert radius / 4 <= np.abs(change).max() <= radius
    if "A" in mode:
        assert not change[..., -1].any()


@pytest.mark.parametrize("size", [(64, 64), (403, 302), (130, 390), (40, 50), (65, 64)])
def test_window_matches_resized_output(make_image, size):
    image = make_image(*size)
    perturbation = make_saturated_perturbation(image)
    _, height, width = perturbation.full_region.clean.shape
    resized = perturbation.apply_to_image(image).resize((width, height), Image.Resampling.BILINEAR)
    last_window = render_window(perturbation, max(height, width) - 64)
    error = np.abs(last_window - np.asarray(resized)[-64:, -64:])
    assert error.max() < 3 and error.mean() < 0.5  # the overshoot is clipped to the radius


def test_pattern_survives_downscaling(make_image):
    image = make_image(384, 384)
    protected = make_saturated_perturbation(image).apply_to_image(image)
    change = np.asarray(protected.reduce(6), int) - np.asarray(image.reduce(6))
    assert change.std() > 3.5 * 11 / 6  # independent signs at full size would leave 11 / 6


def test_gray_rgb_image_stays_gray(make_image):
    image = make_image().convert("L").convert("RGB")
    perturbation = make_saturated_perturbation(image)
    protected = np.asarray(perturbation.apply_to_image(image))
    assert (protected == protected[..., :1]).all()
    assert (protected != np.asarray(image)).any()
    np.testing.assert_allclose(render_window(perturbation), protected[:, :64], atol=1e-3)


def test_bounds_keep_pixels_between_black_and_white():
    window = render_window(make_saturated_perturbation(Image.new("RGB", (64, 64), "red")))
    assert window.min() >= 0 and window.max() <= 255


def test_momentum_step_matches_closed_form(make_image):
    overrides = {"momentum": 0.5, "radius": 60}
    settings = PRESETS["standard"].settings.apply_overrides(overrides)
    batch = AdditiveBatch([AdditivePerturbation(make_image(), 64, settings)], CPU)
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, *batch.delta.shape, generator=generator).sign()
    for gradient in 1e-25 * first, 7 * second:  # the gradient's scale has no effect
        batch.delta.grad = gradient
        batch.apply_pgd_step(batch.take_gradient(), 2)
    velocity = first / 2 + second
    expected = 2 * first + 2 * velocity / velocity.square().mean().sqrt()
    torch.testing.assert_close(batch.delta.data, expected)
