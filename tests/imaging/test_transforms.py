import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from metacloak.config.settings import TransformConfig
from metacloak.imaging.transforms import (
    SquareTransform,
    apply_square_transforms,
    sample_trainer_transform,
)


def sample_views(image, count, **options):
    config, generator = TransformConfig(**options), torch.Generator().manual_seed(0)
    return torch.stack([sample_trainer_transform(image, config, generator) for _ in range(count)])


@pytest.mark.parametrize("size", [(32, 45), (45, 32)])
@pytest.mark.parametrize("blur_kernel", [1, 7])
def test_apply_square_transforms_matches_interpolate_and_scipy(size, blur_kernel):
    transforms = [
        SquareTransform(size[0] - 32, size[1] - 32, 32, is_flipped=True, sigma=0.1),
        SquareTransform(0, 0, 32, is_bicubic=True, sigma=2),
        SquareTransform(5, 2, 21, is_flipped=True, sigma=0.7),
        SquareTransform(1, 17, 13, is_bicubic=True),
    ]
    images = torch.rand(4, 3, *size, generator=torch.Generator().manual_seed(0))
    outputs = apply_square_transforms(images, transforms, blur_kernel)
    for image, output, transform in zip(images, outputs, transforms, strict=True):
        top, left, side_length, is_bicubic, is_flipped, sigma = transform
        crop = image[None, :, top : top + side_length, left : left + side_length]
        resized = F.interpolate(crop, 32, mode="bicubic" if is_bicubic else "bilinear")[0]
        flipped = resized.flip(-1) if is_flipped else resized
        expected = gaussian_filter(
            flipped.numpy(), sigma, radius=blur_kernel // 2, mode="mirror", axes=(1, 2)
        )
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_sample_trainer_transform_flips_half_of_the_views():
    views = sample_views(torch.arange(16.0).expand(3, 16, 16), 200)
    assert 75 < (views[:, 0, 0, 0] > views[:, 0, 0, -1]).sum() < 125


@pytest.mark.parametrize("size", [(16, 21), (48, 16)])
def test_sample_trainer_transform_covers_the_borders(size):
    image = torch.zeros(3, *size, requires_grad=True)
    sample_views(image, 400, blur_kernel=1).sum().backward()
    assert image.grad.min() > 0.75 * 400 * min(size) / max(size) / 2


def test_sample_trainer_transform_resizes_crops_to_the_short_side():
    ramp = torch.arange(40.0).expand(3, 32, 40)
    views = sample_views(ramp, 200, blur_kernel=1, flip_chance=0, min_crop=0.5)
    side_lengths = (views[:, 0, 0, -1] - views[:, 0, 0, 0] + 1).round()
    assert views.shape[1:] == (3, 32, 32)
    assert (side_lengths.min(), side_lengths.max()) == (16, 32)
