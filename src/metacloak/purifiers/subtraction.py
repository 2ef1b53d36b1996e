"""Estimate the cloak from what its upsampling and the source's JPEG lattice reveal; subtract it.

The estimate uses no frequency that the trainer sees, except through the lattice: it is no denoiser.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from metacloak.cloak import lattice as jpeg
from metacloak.errors import InputError
from metacloak.imaging.transforms import compute_training_size, image_to_tensor, tensor_to_image
from metacloak.purifiers.context import PurifierContext

LinearMap = Callable[[Tensor], Tensor]
MatrixFactory = Callable[[int, int], Tensor]

MAX_PIXEL_COUNT = 16_000_000
_TILE_SIDE = 384
_PATTERN_VARIANCE = 40.0
_ROUNDING_VARIANCE = 0.15
_SOLVER_STEP_COUNT, _HARMONIC_ROUND_COUNT, _LATTICE_ROUND_COUNT = 10, 3, 4


class _Observation(NamedTuple):
    """`target` is `transform` of the pattern, plus noise whose precision is `weights`."""

    transform: LinearMap
    target: Tensor
    weights: Tensor


def make_smoothstep_matrix(source_length: int, length: int) -> Tensor:
    """Return the matrix of smoothstep interpolation from `source_length` to `length` samples.

    Its harmonics resemble those of a clipped cloak.
    """
    centers = (torch.arange(length)[:, None] + 0.5) * source_length / length - 0.5
    overlap = 1 - (centers.clamp(0, source_length - 1) - torch.arange(source_length)).abs()
    return overlap.clamp(min=0).square() * (3 - 2 * overlap)


def apply_subtraction(
    image: Image.Image, generator: torch.Generator, context: PurifierContext
) -> Image.Image:
    """Subtract from `image` the estimate of a cloak that was made at the training size."""
    return subtract_cloak(image, context.resolution)


def subtract_cloak(
    image: Image.Image,
    resolution: int,
    make_matrix: MatrixFactory = make_smoothstep_matrix,
    lattice: jpeg.Lattice | None = None,
) -> Image.Image:
    """Return the RGB `image` minus its estimated frame pattern, at full size.

    Args:
        image: At most `MAX_PIXEL_COUNT` pixels.
        resolution: The short side at which the pattern was optimized.
        make_matrix: Returns the assumed upsampling of one axis, given its two lengths.
        lattice: The source JPEG's lattice. Default: estimated from `image`.
    """
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise InputError(
            f"The purifier subtract takes at most {MAX_PIXEL_COUNT} pixels, "
            f"got {image.width} x {image.height}."
        )
    lattice = lattice or jpeg.detect_lattice(image, _fit_standard_table)
    width, height = min(compute_training_size(image.size, resolution), image.size)
    rows, columns = make_matrix(height, image.height), make_matrix(width, image.width)
    top, left = lattice.offset if lattice else (0, 0)
    result = image.copy()
    for y, x in product(_split_axis(top, image.height), _split_axis(left, image.width)):
        tile_rows, tile_columns = (matrix[:, matrix.any(0)] for matrix in (rows[y], columns[x]))
        tile = subtract_pattern(
            image.crop((x.start, y.start, x.stop, y.stop)),
            partial(_render_separable, tile_rows, tile_columns),
            (tile_rows.shape[1], tile_columns.shape[1]),
            image.height / height,
            lattice,
        )
        result.paste(tile, (x.start, y.start))
    return result


def subtract_pattern(
    tile: Image.Image,
    render: LinearMap,
    shape: Sequence[int],
    ratio: float,
    lattice: jpeg.Lattice | None,
) -> Image.Image:
    """Return `tile`, which consists of whole blocks, minus `render` of the best-fitting pattern.

    Args:
        tile: An RGB image.
        render: The linear map from the pattern's planes to the tile's.
        shape: The pattern's height and width.
        ratio: The factor by which `render` enlarges.
        lattice: The source JPEG's lattice, or None if the source was no JPEG.
    """
    planes = jpeg.mix_channels(jpeg.RGB_TO_YCBCR, 255 * image_to_tensor(tile) - 128)
    components = []
    for channels, factors, steps in _list_components(lattice):
        component = planes[channels]
        pattern = torch.zeros(len(component), *shape)
        for _ in range(_HARMONIC_ROUND_COUNT):
            harmonics = _observe_harmonics(component, render, pattern, ratio)
            pattern = _solve_pattern([harmonics], pattern)
        if steps is None:
            components.append(component - render(pattern))
            continue
        for _ in range(_LATTICE_ROUND_COUNT):
            pattern = _solve_pattern(
                [harmonics, _observe_lattice(component, render, pattern, factors, steps)], pattern
            )
        coefficients = jpeg.compute_block_dct(
            jpeg.subsample_chroma(component - render(pattern), factors)
        )
        rounded = jpeg.invert_block_dct((coefficients / steps).round() * steps)
        components.append(jpeg.upsample_chroma(rounded, factors))
    planes = torch.cat(components)
    return tensor_to_image((jpeg.mix_channels(jpeg.YCBCR_TO_RGB, planes) + 128).clamp(0, 255) / 255)


def _render_separable(rows: Tensor, columns: Tensor, pattern: Tensor) -> Tensor:
    return rows @ pattern @ columns.T


def _observe_harmonics(
    planes: Tensor, render: LinearMap, pattern: Tensor, ratio: float
) -> _Observation:
    """Return the frequencies above the pattern's Nyquist limit, where the image is the noise.

    The noise's spectrum and local power are estimated from what `pattern` leaves unexplained.
    """
    size = planes.shape[1:]
    vertical, horizontal = torch.fft.fftfreq(size[0]).abs()[:, None], torch.fft.rfftfreq(size[1])
    is_outside = vertical.maximum(horizontal) > 0.5 / ratio
    residual = planes - render(pattern)
    window = torch.hann_window(size[0]).outer(torch.hann_window(size[1]))
    windowed = _apply_laplacian(residual) * window
    spectrum = torch.fft.rfft2(windowed).abs().square() / window.square().sum()
    spectrum = F.avg_pool2d(spectrum, 7, 1, 3, count_include_pad=False)
    laplacian = 4 - 2 * (2 * torch.pi * vertical).cos() - 2 * (2 * torch.pi * horizontal).cos()
    response = is_outside * (spectrum + _ROUNDING_VARIANCE * laplacian.square() + 1e-6).rsqrt()

    def whiten_planes(values: Tensor) -> Tensor:
        whitened: Tensor = torch.fft.irfft2(
            torch.fft.rfft2(_apply_laplacian(values)) * response, size
        )
        return whitened

    power = F.avg_pool2d(whiten_planes(residual).square(), 8) / is_outside.float().mean().clamp(
        min=1e-3
    )
    power = F.interpolate(power[None], size, mode="bilinear")[0]
    return _Observation(
        lambda values: whiten_planes(render(values)), whiten_planes(planes), 1 / (power + 0.05)
    )


def _apply_laplacian(planes: Tensor) -> Tensor:
    """Return the Laplacian of `planes`. Unlike them, it has no step where an FFT wraps around."""
    padded = F.pad(planes, (1, 1, 1, 1), "replicate")
    return (
        padded[:, :-2, 1:-1]
        + padded[:, 2:, 1:-1]
        + padded[:, 1:-1, :-2]
        + padded[:, 1:-1, 2:]
        - 4 * planes
    )


def _observe_lattice(
    planes: Tensor, render: LinearMap, pattern: Tensor, factors: jpeg.Factors, steps: Tensor
) -> _Observation:
    """Return the distances from the lattice, unwrapped by `pattern`, where they are not uniform."""
    rows, columns = (
        jpeg.subsample_chroma(torch.eye(length)[None], (factor, 1))[0]
        for length, factor in zip(planes.shape[1:], factors, strict=True)
    )

    def compute_coefficients(values: Tensor) -> Tensor:
        return jpeg.compute_block_dct(values if factors == (1, 1) else rows @ values @ columns.T)

    fitted = compute_coefficients(render(pattern))
    residual = (compute_coefficients(planes) - fitted + steps / 2) % steps - steps / 2
    variance = residual.square().mean((1, 2), keepdim=True)
    is_reliable = variance < 0.6 * steps.square() / 12
    weights = is_reliable / (_ROUNDING_VARIANCE + 0.3 * variance + 0.3 * residual.square())
    return _Observation(
        lambda values: compute_coefficients(render(values)), fitted + residual, weights
    )


def _list_components(
    lattice: jpeg.Lattice | None,
) -> list[tuple[slice, jpeg.Factors, Tensor | None]]:
    if lattice is None:
        return [(slice(3), (1, 1), None)]
    return [
        (slice(1), (1, 1), lattice.luma_steps),
        (slice(1, 3), lattice.factors, lattice.chroma_steps),
    ]


@torch.enable_grad()
def _solve_pattern(observations: Sequence[_Observation], start: Tensor) -> Tensor:
    """Return the posterior mean of a Gaussian pattern, by conjugate gradients from `start`."""
    variable = start.clone().requires_grad_()
    outputs = [item.transform(variable) for item in observations]

    def apply_adjoint(errors: Iterable[Tensor]) -> Tensor:
        weighted = [item.weights * error for item, error in zip(observations, errors, strict=True)]
        return torch.autograd.grad(outputs, variable, weighted, retain_graph=True)[0]

    errors = (item.target - item.transform(start) for item in observations)
    solution = start
    direction = residual = apply_adjoint(errors) - start / _PATTERN_VARIANCE
    for _ in range(_SOLVER_STEP_COUNT):
        curvature = apply_adjoint(item.transform(direction) for item in observations)
        curvature = curvature + direction / _PATTERN_VARIANCE
        norm = residual.square().sum((1, 2), keepdim=True) + 1e-12
        step = norm / ((direction * curvature).sum((1, 2), keepdim=True) + 1e-12)
        solution, residual = solution + step * direction, residual - step * curvature
        direction = residual + residual.square().sum((1, 2), keepdim=True) / norm * direction
    return solution


def _split_axis(start: int, length: int) -> list[slice]:
    """Return the tiles that cover the whole 16-pixel blocks from `start`."""
    stop = length - (length - start) % 16
    offsets = range(start, stop, _TILE_SIDE)
    return [slice(offset, min(offset + _TILE_SIDE, stop)) for offset in offsets]


@cache
def get_standard_tables(quality: int) -> Tensor:
    """Return libjpeg's luma and chroma steps at `quality`, as a 2 x 64 tensor."""
    return torch.tensor(jpeg.read_standard_steps(quality)).float()


def _fit_standard_table(coefficients: Tensor, is_chroma: bool) -> Tensor:
    """Return the libjpeg table that fits best: a cloak hides the small steps from a direct fit."""
    cosine_sums, counts = jpeg.measure_periodicity(coefficients)
    scores = cosine_sums / counts.clamp(min=1).sqrt()
    tables = [get_standard_tables(quality)[int(is_chroma)] for quality in range(50, 101)]
    return max(tables, key=lambda table: float(scores[torch.arange(64), table.long() - 1].sum()))
