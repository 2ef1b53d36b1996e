from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from metacloak.purifiers import restoration
from metacloak.purifiers.context import PurifierContext


class UpscalerCall(NamedTuple):
    images: torch.Tensor
    noise_level: int
    prompt: str
    guidance_scale: float


def record_upscaler_calls(purifier, image):
    """Run `purifier` on `image` of a dog, whose short side is the training size."""
    calls = []

    def upscale_images(images, noise_level, generator, *, prompt, guidance_scale):
        calls.append(UpscalerCall(images, noise_level, prompt, guidance_scale))
        return F.interpolate(images, scale_factor=4)

    context = PurifierContext(min(image.size), "dog", upscale_images)
    assert purifier(image, torch.Generator().manual_seed(0), context).size == image.size
    return calls


@pytest.mark.parametrize(
    ("purifier", "resolution", "sides"),
    [
        (restoration.apply_super_resolution, 512, [128]),
        (restoration.apply_super_resolution, 64, [16]),
        (restoration.apply_total_variation, 512, [64, 128]),
        (restoration.apply_total_variation, 64, [32]),
    ],
)
def test_upscaler_gets_paper_sizes_and_prompt(purifier, resolution, sides):
    calls = record_upscaler_calls(purifier, Image.new("RGB", (resolution * 3 // 2, resolution)))
    assert [call.images.shape[2:] for call in calls] == [(side, side * 3 // 2) for side in sides]
    assert {call[1:] for call in calls} == {(20, "A photo of a dog", 9)}


@pytest.mark.parametrize(("resolution", "side", "weight"), [(512, 64, 0.01), (64, 32, 0.02)])
def test_total_variation_gets_paper_settings(monkeypatch, resolution, side, weight):
    problems = []

    def record_problem(*problem):
        problems.append(problem)
        return torch.ones_like(problem[0])

    monkeypatch.setattr(restoration, "minimize_total_variation", record_problem)
    image = Image.new("RGB", (resolution, resolution))
    calls = record_upscaler_calls(restoration.apply_total_variation, image)
    [(thumbnail, mask, actual_weight)] = problems
    assert thumbnail.shape == mask.shape == (3, side, side)
    assert mask.float().mean() == pytest.approx(0.98, abs=0.007)
    assert actual_weight == pytest.approx(weight)
    assert all(call.images.min() > 0.999 for call in calls)


def test_noisy_upscaling_adds_noise_and_has_no_prompt():
    image = Image.new("RGB", (64, 64), (128, 128, 128))
    [call] = record_upscaler_calls(restoration.apply_noisy_upscaling, image)
    assert (call.images.shape[2:], *call[1:]) == ((64, 64), 320, "", 1)
    assert (call.images - 128 / 255).square().mean().sqrt() == pytest.approx(0.05, rel=0.03)


def test_upscale_lanczos_matches_kernel():
    line = torch.full((1, 3, 8, 16), 0.25)
    line[..., 8] = 0.75
    distance = (torch.arange(64) + 0.5) / 4 - 8.5
    kernel = torch.sinc(distance) * torch.sinc(distance / 3) * (distance.abs() < 3)
    expected = (0.25 + 0.5 * kernel).expand(1, 3, 32, 64)
    actual = restoration.upscale_lanczos(line, 0, torch.Generator(), prompt="", guidance_scale=1)
    torch.testing.assert_close(actual, expected, atol=0.003, rtol=0)
