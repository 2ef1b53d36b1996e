import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import structural_similarity

from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.projection import VisibilityProjection
from metacloak.config.presets import PRESETS
from metacloak.config.settings import VisibilityBudget

RADIUS = 11
FLAT_HALF, TEXTURED_HALF = np.s_[..., :48], np.s_[..., 48:]


def project_noise(budget, noise_deviation=RADIUS):
    """Return an image with a flat and a textured half, white noise, and the noise's projection."""
    generator = torch.Generator().manual_seed(0)
    pixel_values = torch.full((1, 3, 96, 96), 128.0)
    pixel_values[TEXTURED_HALF] += 30 * torch.randn(3, 96, 48, generator=generator)
    noise = noise_deviation * torch.randn(pixel_values.shape, generator=generator)
    mask, radii = torch.ones_like(noise), torch.full((1, 1, 1, 1), RADIUS)
    projection, delta = VisibilityProjection(pixel_values, mask, radii, budget), noise.clone()
    for _ in range(10):
        projection(delta)
    return pixel_values[0], noise[0], delta[0]


@pytest.mark.parametrize("grain", [0.1, 0.2])
def test_projection_grain_sets_ssim(grain):
    clean, _, delta = project_noise(VisibilityBudget(grain=grain), 6)
    ssim = structural_similarity(
        clean.numpy(),
        (clean + delta).numpy(),
        channel_axis=0,
        data_range=255,
        gaussian_weights=True,
    )
    assert 1 - ssim == pytest.approx((RADIUS * grain / (0.03 * 255)) ** 2, rel=0.15)


def test_projection_level_sets_root_mean_square():
    *_, delta = project_noise(VisibilityBudget(level=0.5))
    assert delta.square().mean().sqrt() == pytest.approx(0.5 * RADIUS)


def test_projection_reduces_flat_areas_first():
    *_, delta = project_noise(VisibilityBudget(grain=0.3))
    assert delta[FLAT_HALF].std() < delta[TEXTURED_HALF].std() / 2


def test_projection_keeps_pattern_within_budget():
    _, noise, delta = project_noise(VisibilityBudget(level=0.5, grain=0.3), 2)
    assert torch.equal(noise, delta)


def test_projection_excludes_transparent_areas_from_budget(make_image):
    image = Image.new("RGBA", (256, 64))
    image.paste(make_image(64, 64))
    settings = PRESETS["standard"].settings.apply_overrides(
        {"budget.level": 0.3, "budget.grain": 1}
    )
    perturbation = AdditivePerturbation(image, 64, settings)
    batch = AdditiveBatch([perturbation], torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        batch.apply_pgd_step(1 + torch.rand(batch.delta.shape, generator=generator), 2)
    batch.store()
    visible_rms = perturbation.delta[..., :64].square().mean().sqrt().item()
    assert visible_rms == pytest.approx(0.3 * RADIUS, rel=0.02)
