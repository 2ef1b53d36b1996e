import sys

import numpy as np
import pytest
import torch

from metacloak.errors import MetricUnavailableError
from metacloak.metrics.lpips import load_lpips


def convert_to_batch(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].double() / 255


def test_lpips_matches_equation_1_of_zhang(
    piq, checkpoint_directory, seeded_rng, make_image, add_noise, edge_case_images
):
    with torch.device("meta"):
        vgg = sys.modules["torchvision.models"].vgg16()
    state_dict = {
        key: torch.zeros(1).expand(value.shape) for key, value in vgg.state_dict().items()
    }
    layers = vgg.features.to_empty(device="cpu").requires_grad_(False)
    for weight in layers.parameters():
        weight.normal_(0, (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.05)
    torch.save(
        state_dict | layers.state_dict(prefix="features."),
        checkpoint_directory / "vgg16-397923af.pth",
    )
    scales = [torch.rand(1, width, 1, 1) for width in (64, 128, 256, 512, 512)]
    torch.save(scales, checkpoint_directory / "lpips_weights.pt")

    original = make_image()
    noisy = add_noise(original, 10)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pair = (
        torch.cat([convert_to_batch(original), convert_to_batch(noisy)]).float() - mean
    ) / deviation
    expected = 0
    for end, scale in zip((4, 9, 16, 23, 30), scales, strict=True):
        x, y = torch.nn.functional.normalize(layers[:end](pair))
        expected += (scale[0] * (x - y) ** 2).sum(0).mean().item()
    lpips = load_lpips()
    assert lpips(original, noisy) == pytest.approx(expected, rel=1e-4)
    assert [lpips(image, image) for image in edge_case_images] == [0, 0, 0]


def test_lpips_limits_short_side_to_512(piq, checkpoint_directory, monkeypatch, make_image):
    for name in "lpips_weights.pt", "vgg16-397923af.pth":
        torch.save([], checkpoint_directory / name)

    class WidthProbe(torch.nn.Module):
        def forward(self, x, y):
            return x.shape[-1]

    monkeypatch.setattr(piq, "LPIPS", WidthProbe)
    images = make_image(2048, 1024), make_image(300, 200)
    assert [load_lpips()(image, image) for image in images] == [1024, 300]


def test_lpips_names_missing_weights_or_library(piq, checkpoint_directory, monkeypatch):
    with pytest.raises(MetricUnavailableError, match=r"lpips_weights\.pt.*offline"):
        load_lpips()
    monkeypatch.setitem(sys.modules, "piq", None)
    with pytest.raises(MetricUnavailableError, match="pip install piq"):
        load_lpips()
