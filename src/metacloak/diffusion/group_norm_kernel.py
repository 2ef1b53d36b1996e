"""Channels-last group normalization with an optional SiLU, in Triton, for frozen layers.

It makes three passes over a feature map forward and five backward, and saves only its input.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

_SUM_INPUTS, _NORMALIZE, _SUM_GRADIENTS, _PROPAGATE = map(tl.constexpr, range(4))
"""The kernel's stages: two for the forward pass, and two for the backward pass."""
_BLOCK_PIXEL_COUNT, _BLOCK_CHANNEL_COUNT = tl.constexpr(32), tl.constexpr(64)
_MAX_CHUNK_COUNT = 256
"""The programs among which one image's pixels are divided."""


def apply_group_norm(
    features: Tensor, norm: nn.GroupNorm, shift: Tensor | None = None, *, silu: bool = False
) -> Tensor:
    """Return `norm(features + shift)` in channels-last layout.

    Args:
        features: An NCHW batch.
        norm: A layer whose weight and bias need no gradient.
        shift: Added to every pixel first. It has the shape C or N x C.
        silu: Whether to apply SiLU to the result.
    """
    features = features.contiguous(memory_format=torch.channels_last)
    if shift is not None:
        shift = shift.expand(features.shape[:2])
    output: Tensor = _GroupNormFunction.apply(features, shift, norm, silu)
    return output


@torch.inference_mode(False)
@torch.enable_grad()
def verify_kernel(device: torch.device) -> None:
    """Raise `AssertionError` unless every stage agrees with PyTorch on `device`, in float32."""
    generator = torch.Generator().manual_seed(0)
    features, direction = torch.randn(2, 2, 80, 5, 9, generator=generator).to(device)
    shift, weight, bias = torch.randn(3, 80, generator=generator).to(device)
    norm = nn.GroupNorm(8, 80, device="meta")
    norm.weight, norm.bias = (nn.Parameter(each, requires_grad=False) for each in (weight, bias))
    inputs = features.requires_grad_(), shift.requires_grad_()
    actual, expected = (
        (output, *torch.autograd.grad(output, inputs, direction))
        for output in (
            apply_group_norm(features, norm, shift, silu=True),
            F.silu(norm(features + shift[:, None, None])),
        )
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


class _GroupNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, features: Tensor, shift: Tensor | None, norm: nn.GroupNorm, silu: bool
    ) -> Tensor:
        sums = _run_stage(_SUM_INPUTS, norm, False, features, shift)
        context.norm, context.silu = norm, silu
        context.save_for_backward(features, shift, sums)
        return _run_stage(_NORMALIZE, norm, silu, features, shift, sums)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        features, shift, sums = context.saved_tensors
        arguments = context.norm, context.silu, features, shift, sums, gradient
        gradient = _run_stage(_PROPAGATE, *arguments, _run_stage(_SUM_GRADIENTS, *arguments))
        return gradient, gradient.sum((2, 3)) if context.needs_input_grad[1] else None, None, None


def _run_stage(
    stage: Any,
    norm: nn.GroupNorm,
    silu: bool,
    features: Tensor,
    shift: Tensor | None,
    sums: Tensor | None = None,
    gradient: Tensor | None = None,
    gradient_sums: Tensor | None = None,
) -> Tensor:
    """Return a feature map, or for a summing stage two sums for each image and group."""
    image_count, channel_count, height, width = features.shape
    block_count = triton.cdiv(height * width, _BLOCK_PIXEL_COUNT.value)
    chunk_length = triton.cdiv(block_count, _MAX_CHUNK_COUNT) * _BLOCK_PIXEL_COUNT.value
    chunk_count = triton.cdiv(height * width, chunk_length)
    is_summing = stage is _SUM_INPUTS or stage is _SUM_GRADIENTS
    if is_summing:
        output = features.new_empty(image_count, chunk_count, channel_count, 2, dtype=torch.float32)
    else:
        output = torch.empty_like(features)
    grid = triton.cdiv(channel_count, _BLOCK_CHANNEL_COUNT.value), chunk_count, image_count
    with torch.cuda.device_of(features):
        _process_chunk[grid](
            *(features, shift, norm.weight, norm.bias, sums, gradient, gradient_sums, output),
            *(height * width, channel_count, channel_count // norm.num_groups, chunk_length),
            shift_stride=0 if shift is None else shift.stride(0),
            epsilon=norm.eps,
            stage=stage.value,
            silu=silu,
        )
    if is_summing:
        return output.view(image_count, chunk_count, norm.num_groups, -1, 2).sum((1, 3))
    return output


@triton.jit(do_not_specialize=["pixel_count", "group_size", "chunk_length", "shift_stride"])  # type: ignore[untyped-decorator]
def _process_chunk(
    features: tl.tensor,
    shifts: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    sums: tl.tensor,
    gradients: tl.tensor,
    gradient_sums: tl.tensor,
    output: tl.tensor,
    pixel_count: int,
    channel_count: int,
    group_size: int,
    chunk_length: int,
    shift_stride: int,
    epsilon: float,
    stage: tl.constexpr,
    silu: tl.constexpr,
) -> None:
    """Run `stage` on one block of channels, in one chunk of one image's pixels."""
    channels = tl.program_id(0) * _BLOCK_CHANNEL_COUNT + tl.arange(0, _BLOCK_CHANNEL_COUNT)
    chunk, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    is_channel = channels < channel_count
    sum_offsets = 2 * ((image * channel_count + channels) // group_size)
    inverse_count = 1.0 / (pixel_count * group_size)

    shift = tl.zeros([_BLOCK_CHANNEL_COUNT], tl.float32)
    if shifts is not None:
        shift = tl.load(shifts + image * shift_stride + channels, is_channel, 0).to(tl.float32)
    if stage != _SUM_INPUTS:
        weight = tl.load(weights + channels, is_channel, 0).to(tl.float32)[None, :]
        bias = tl.load(biases + channels, is_channel, 0).to(tl.float32)[None, :]
        mean = tl.load(sums + sum_offsets, is_channel, 0)[None, :] * inverse_count
        mean_square = tl.load(sums + sum_offsets + 1, is_channel, 0)[None, :] * inverse_count
        inverse_deviation = tl.rsqrt(tl.maximum(mean_square - mean * mean, 0) + epsilon)
    if stage == _PROPAGATE:
        mean_gradient = tl.load(gradient_sums + sum_offsets, is_channel, 0) * inverse_count
        mean_product = tl.load(gradient_sums + sum_offsets + 1, is_channel, 0) * inverse_count

    first_total = tl.zeros([_BLOCK_PIXEL_COUNT, _BLOCK_CHANNEL_COUNT], tl.float32)
    second_total = tl.zeros([_BLOCK_PIXEL_COUNT, _BLOCK_CHANNEL_COUNT], tl.float32)
    for start in range(0, chunk_length, _BLOCK_PIXEL_COUNT):
        pixels = chunk * chunk_length + start + tl.arange(0, _BLOCK_PIXEL_COUNT)
        offsets = (image * pixel_count + pixels[:, None]) * channel_count + channels[None, :]
        mask = (pixels[:, None] < pixel_count) & is_channel[None, :]
        values = tl.load(features + offsets, mask, 0).to(tl.float32) + shift[None, :]
        if stage == _SUM_INPUTS:
            values = tl.where(mask, values, 0)
            first_total += values
            second_total += values * values
        else:
            normalized = (values - mean) * inverse_deviation
            scaled = normalized * weight + bias
            if stage == _NORMALIZE:
                tl.store(output + offsets, scaled * tl.sigmoid(scaled) if silu else scaled, mask)
            else:
                gradient = tl.load(gradients + offsets, mask, 0).to(tl.float32) * weight
                if silu:
                    sigmoid = tl.sigmoid(scaled)
                    gradient *= sigmoid * (1 + scaled * (1 - sigmoid))
                if stage == _SUM_GRADIENTS:
                    first_total += gradient
                    second_total += gradient * normalized
                else:
                    gradient -= mean_gradient[None, :] + normalized * mean_product[None, :]
                    tl.store(output + offsets, gradient * inverse_deviation, mask)

    if stage == _SUM_INPUTS or stage == _SUM_GRADIENTS:  # noqa: SIM109 (Triton has no `in`)
        output += 2 * ((image * tl.num_programs(1) + chunk) * channel_count + channels)
        tl.store(output, tl.sum(first_total, 0), is_channel)
        tl.store(output + 1, tl.sum(second_total, 0), is_channel)
