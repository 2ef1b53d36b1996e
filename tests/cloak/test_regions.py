from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from metacloak import PRESETS
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.augmentation import count_views_per_step, render_views
from metacloak.cloak.batch import Window
from metacloak.cloak.regions import compute_head_box
from metacloak.cloak.views import sample_views
from metacloak.faces.face import Face

CPU = torch.device("cpu")
SETTINGS = PRESETS["standard"].settings.apply_overrides(
    {"objectives.identity.weight": 0, "objectives.shift.weight": 0}
)
FACES = [Face(60, 70, 60), Face(370, 280, 50), Face(200, 100, 40)]


def sample_view_supports(perturbation, view_count):
    """Return, for each of `view_count` random views, the pixels of the pattern that it shows."""
    batch = AdditiveBatch([perturbation] * view_count, CPU)
    generator = torch.Generator().manual_seed(0)
    views = sample_views(batch.perturbations, range(view_count), 64, generator)
    render_views(batch, views, SimpleNamespace(resolution=64), generator).sum().backward()
    gradients = batch.delta.grad[:, 0]
    supports = gradients > 0.1 * gradients.amax((1, 2), keepdim=True)  # above the side lobes
    return supports.mT if perturbation.is_landscape else supports


@given(st.floats(0, 400), st.floats(0, 300), st.floats(10, 130))
def test_head_box_is_a_square_in_the_image_around_the_face(x, y, side):
    left, top, right, bottom = compute_head_box(Face(x, y, side), (400, 300))
    assert right - left == pytest.approx(bottom - top)
    assert 0 <= left <= max(x - side / 2, 0) and min(x + side / 2, 400) - 1e-9 <= right <= 400
    assert 0 <= top <= max(y - side / 2, 0) and min(y + side / 2, 300) - 1e-9 <= bottom <= 300


def test_head_window_matches_cropped_output(make_image):
    image = make_image(400, 300)
    perturbation = AdditivePerturbation(image, 64, SETTINGS, FACES)
    perturbation.initialize_uniform(11, torch.Generator().manual_seed(0))
    protected = perturbation.apply_to_image(image)
    heads = AdditiveBatch([perturbation], CPU).render_windows([Window(0, i) for i in (1, 2, 3)])
    for face, head in zip(FACES, heads.detach(), strict=True):
        box = compute_head_box(face, image.size)
        expected = np.asarray(protected.resize((64, 64), Image.Resampling.BILINEAR, box))
        error = np.abs(255 * head.permute(1, 2, 0).numpy() - expected)
        assert error.max() < 4 and error.mean() < 0.5  # the overshoot is clipped to the radius


def test_views_cover_every_face_and_the_whole_image(make_image):
    perturbation, step_count = AdditivePerturbation(make_image(400, 300), 64, SETTINGS, FACES), 100
    supports = sample_view_supports(perturbation, step_count * count_views_per_step(perturbation))
    assert supports.any(0).all()
    close_ups = supports[supports.float().mean((1, 2)) < 0.2]
    for face in FACES:
        assert close_ups[:, int(face.y * 64 / 300), int(face.x * 64 / 300)].sum() > step_count / 3


@pytest.mark.parametrize("side", range(60, 240, 30))
def test_views_crop_tightly_at_any_face_size(make_image, side):
    perturbation = AdditivePerturbation(make_image(300, 300), 64, SETTINGS, [Face(150, 150, side)])
    area_fractions = sample_view_supports(perturbation, 60).float().mean((1, 2))
    assert 300 * area_fractions.min().sqrt() < 1.5 * side
