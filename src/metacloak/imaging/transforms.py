"""Image conversions, and a trainer's differentiable transforms. Tensors are float32 in [0, 1]."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from metacloak.config.settings import TransformConfig

RESAMPLER = Image.Resampling.BILINEAR
"""The filter with which a trainer is assumed to shrink images: that of diffusers' DreamBooth."""
TRAINER_DRAW_COUNT = 5
"""The random numbers that `make_trainer_transform` takes."""
_CUBIC_COEFFICIENT = -0.75
"""Of Keys' cubic convolution kernel, as in `torch.nn.functional.interpolate`."""


class SquareTransform(NamedTuple):
    """Crop a square, resize it to the image's short side, flip it horizontally, and blur it."""

    top: int
    left: int
    side_length: int
    is_bicubic: bool = False
    """Whether the resizing is bicubic. Otherwise it is bilinear."""
    is_flipped: bool = False
    sigma: float = 1.0
    """The blur's standard deviation in pixels."""


def compute_training_size(size: tuple[int, int], resolution: int) -> tuple[int, int]:
    """Return `size` scaled so that its short side is `resolution`."""
    width, height = (resolution * side // min(size) for side in size)
    return width, height


def image_to_tensor(image: Image.Image) -> Tensor:
    """Return the 8-bit `image` as a CHW tensor."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255


def tensor_to_image(pixels: Tensor) -> Image.Image:
    """Return the CHW tensor `pixels` as an 8-bit image."""
    return Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).cpu().numpy())


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. Unlike `Tensor.to`, it does not wait for queued CUDA kernels."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def resize_short_side(
    image: Image.Image, resolution: int, resampler: Image.Resampling = RESAMPLER
) -> Image.Image:
    """Return `image` in RGB, resized with `resampler` so that its short side is `resolution`."""
    return image.convert("RGB").resize(compute_training_size(image.size, resolution), resampler)


def make_training_tensor(image: Image.Image, resolution: int) -> Tensor:
    """Return `image` as a CHW tensor whose short side is `resolution`."""
    return image_to_tensor(resize_short_side(image, resolution))


def resize_tensor(images: Tensor, size: Sequence[int]) -> Tensor:
    """Return the CHW or NCHW `images` at `size`, a height and a width, with antialiasing."""
    if tuple(size) == images.shape[-2:]:
        return images
    batch = images.reshape(-1, *images.shape[-3:])
    resized = F.interpolate(batch, tuple(size), mode="bilinear", antialias=True)
    return resized.reshape(*images.shape[:-2], *size)


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Return `image` after Pillow's JPEG codec at `quality`, with 4:2:0 chroma subsampling."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling="4:2:0")
    return Image.open(file).copy()


def make_square_crop(
    size: Sequence[int], side_fraction: float, center_y: float, center_x: float
) -> SquareTransform:
    """Return a crop that is moved inside the image, so that the borders are sampled often.

    Args:
        size: The image's height and width.
        side_fraction: The crop's side, as a fraction of the short side.
        center_y: The crop's center before it is moved, as a fraction of the height.
        center_x: The same, as a fraction of the width.
    """
    side_length = round(min(size) * side_fraction)
    top, left = (
        min(max(round(center * length - side_length / 2), 0), length - side_length)
        for center, length in zip((center_y, center_x), size, strict=True)
    )
    return SquareTransform(top, left, side_length)


def make_trainer_transform(
    size: Sequence[int], config: TransformConfig, draws: Sequence[float]
) -> SquareTransform:
    """Return a sample g ~ T.

    Args:
        size: The image's height and width.
        config: The distribution T.
        draws: `TRAINER_DRAW_COUNT` uniform random numbers in [0, 1).
    """
    zoom, center_y, center_x, flip, blur = draws
    crop = make_square_crop(size, 1 - zoom * (1 - config.min_crop), center_y, center_x)
    sigma = config.min_sigma + blur * (config.max_sigma - config.min_sigma)
    return crop._replace(is_flipped=flip < config.flip_chance, sigma=sigma)


def sample_trainer_transform(
    image: Tensor, transforms: TransformConfig, generator: Generator
) -> Tensor:
    """Return the CHW `image` under a sample from `transforms`, drawn with `generator`."""
    draws = torch.rand(TRAINER_DRAW_COUNT, generator=generator).tolist()
    transform = make_trainer_transform(image.shape[1:], transforms, draws)
    return apply_square_transforms(image[None], [transform], transforms.blur_kernel)[0]


def apply_square_transforms(
    images: Tensor, transforms: Sequence[SquareTransform], blur_kernel: int = 1
) -> Tensor:
    """Transform a batch with two matrix products, since each transform is linear and separable.

    Args:
        images: An NCHW batch.
        transforms: One for each image.
        blur_kernel: The blur's width in pixels, odd. 1 disables the blur.
    """
    height, width = images.shape[2:]
    are_uncropped = all(item.side_length == height == width for item in transforms)
    if are_uncropped and blur_kernel == 1 and not any(item.is_flipped for item in transforms):
        return images
    matrices = _make_axis_matrices(transforms, (height, width), blur_kernel, images.device)
    rows, columns = matrices.chunk(2, dim=1)
    return rows[..., :height] @ images @ columns[..., :width].mT


def _make_axis_matrices(
    transforms: Sequence[SquareTransform], size: Sequence[int], kernel: int, device: torch.device
) -> Tensor:
    """Return each transform's vertical and horizontal matrix, as N x 2 x min(size) x max(size).

    The intermediate axes are: transform, image axis, output pixel, blur tap, interpolation tap.
    """
    values = [
        [
            (item.top, item.side_length, item.is_bicubic, False, item.sigma),
            (item.left, item.side_length, item.is_bicubic, item.is_flipped, item.sigma),
        ]
        for item in transforms
    ]
    parameters = copy_to_device(torch.tensor(values, dtype=torch.float32), device)
    start, side_length, is_bicubic, is_flipped, sigma = parameters[:, :, None, None, None].unbind(
        -1
    )

    length, last_index = min(size), min(size) - 1
    blur_offsets = torch.arange(-(kernel // 2), kernel // 2 + 1, device=device)[:, None]
    blur_weights = (-0.5 * (blur_offsets / sigma).square()).softmax(3)
    pixels = torch.arange(length, device=device)[:, None, None] + blur_offsets
    pixels = last_index - (last_index - pixels.abs()).abs()  # reflected at both borders
    pixels = torch.where(is_flipped > 0, last_index - pixels, pixels)

    positions = (pixels + 0.5) * side_length / length - 0.5
    taps = positions.floor() + torch.arange(-1, 3, device=device)
    distances = (positions - taps).abs()
    weights = torch.where(is_bicubic > 0, _evaluate_cubic(distances), (1 - distances).relu())
    indices = (start + taps.relu().minimum(side_length - 1)).long()
    matrices = torch.zeros(len(transforms), 2, length, max(size), device=device)
    return matrices.scatter_add_(3, indices.flatten(3), (blur_weights * weights).flatten(3))


def _evaluate_cubic(distances: Tensor) -> Tensor:
    inner = ((_CUBIC_COEFFICIENT + 2) * distances - _CUBIC_COEFFICIENT - 3) * distances.square() + 1
    outer = _CUBIC_COEFFICIENT * (distances - 1) * (distances - 2).square()
    return torch.where(distances <= 1, inner, outer)
