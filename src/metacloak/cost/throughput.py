"""Measure a device's speed in under a second, on layers with constant weights."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from metacloak.config.settings import Settings
from metacloak.cost.pass_costs import ModelCost, PassCost
from metacloak.cost.workloads import (
    compute_total_cost,
    count_protection_steps,
    get_protection_workloads,
)
from metacloak.diffusion.devices import choose_layout, translate_oom_errors
from metacloak.diffusion.winograd import prefers_winograd

if TYPE_CHECKING:
    from metacloak.diffusion.autoencoder import Autoencoder

_WINOGRAD_SAVING = 0.4
"""The fraction of a convolution's time that it saves in Stable Diffusion's encoder at 512 px."""
_EAGER_ELEMENT_FACTOR, _EAGER_CALL_FACTOR = 1.7, 3.5
"""A whole network against the probe's bare layers, fitted to the miniature's steps on a CPU.

They do not apply on CUDA, where a step replays a graph of fused layers.
"""
_SAMPLE_COUNT = 7
_MAX_PROBE_SECONDS = 0.1
"""No further sample is taken after this time."""
_CHANNEL_COUNT, _CPU_SIDE, _GPU_SIDE = 128, 56, 512
_SMALL_BLOCK_COUNT = 8
_COPIED_BYTES = 2**24


@dataclass(frozen=True)
class Throughput:
    """The time for one unit of each kind of work in a `PassCost`, on one device."""

    seconds_per_flop: float
    seconds_per_element: float
    seconds_per_call: float
    seconds_per_copied_byte: float

    def estimate_seconds(self, cost: PassCost) -> float:
        """Return the time of `cost`."""
        return (
            (cost.flops - _WINOGRAD_SAVING * cost.winograd_flops) * self.seconds_per_flop
            + cost.element_count * self.seconds_per_element
            + cost.call_count * self.seconds_per_call
            + cost.copied_bytes * self.seconds_per_copied_byte
        )

    def estimate_seconds_per_cost(
        self, model: ModelCost, settings: Settings, view_count: int
    ) -> float:
        """Return the time on `model` of one TFLOP of a `Workload`, with `view_count` in a step."""
        steps = count_protection_steps([view_count], settings, model).values()
        seconds = sum(self.estimate_seconds(group.total_cost) for group in steps)
        return seconds / compute_total_cost(get_protection_workloads([view_count], settings))


@cache
def measure_throughput(device: torch.device, dtype: torch.dtype) -> Throughput:
    """Time a convolution, a normalization, small layers and a copy, once in a process.

    Args:
        device: The device to time.
        dtype: The precision of the computation.
    """
    side = _CPU_SIDE if device.type == "cpu" else _GPU_SIDE
    element_count = _CHANNEL_COUNT * side**2
    flops = 2 * 2 * 9 * _CHANNEL_COUNT * element_count  # forward and backward

    def time_layers(network: Any, channel_count: int, side: int) -> float:
        network.requires_grad_(False).to(device, dtype, memory_format=choose_layout(device))
        batch = torch.rand(1, channel_count, side, side, generator=torch.Generator())
        batch = batch.to(device, dtype, memory_format=choose_layout(device)).requires_grad_()
        return _time_action(lambda: torch.autograd.grad(network(batch).sum(), batch), device)

    with (
        translate_oom_errors("the preset instant"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        convolution = nn.Conv2d(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, padding=1)
        convolution_seconds = time_layers(convolution, _CHANNEL_COUNT, side)
        normalization = nn.Sequential(nn.GroupNorm(32, _CHANNEL_COUNT), nn.SiLU())
        normalization_seconds = time_layers(normalization, _CHANNEL_COUNT, side)
        small_layers = nn.Sequential()
        for _ in range(_SMALL_BLOCK_COUNT):
            small_layers.extend([nn.GroupNorm(1, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)])
        small_seconds = time_layers(small_layers, 16, 4)
        host_bytes = torch.zeros(_COPIED_BYTES, dtype=torch.uint8)
        copy_seconds = _time_action(lambda: host_bytes.to(device, copy=True), device)
    if device.type != "cuda":
        normalization_seconds *= _EAGER_ELEMENT_FACTOR
        small_seconds *= _EAGER_CALL_FACTOR
    return Throughput(
        seconds_per_flop=convolution_seconds / flops,
        seconds_per_element=normalization_seconds / (2 * len(normalization) * element_count),
        seconds_per_call=small_seconds / (2 * len(small_layers)),
        seconds_per_copied_byte=copy_seconds / _COPIED_BYTES,
    )


def measure_seconds_per_cost(model: Autoencoder, settings: Settings, batch_size: int) -> float:
    """Return the time of one TFLOP of a `Workload`, on a loaded model.

    Args:
        model: Gives the device, the precision and the architecture. It is not run.
        settings: Gives the mix of steps.
        batch_size: The number of views in a step.
    """
    configs = {"vae": {**model.vae.config, "_class_name": type(model.vae).__name__}}
    for part in "unet", "text_encoder", "text_encoder_2":
        if network := getattr(model, part, None):
            configs[part] = network.config if part == "unet" else network.config.to_dict()
    cost = replace(
        ModelCost.from_configs(configs, model.resolution),
        uses_winograd=prefers_winograd(model.device, model.dtype),
        is_trainable=settings.trains_fully,
        gradient_checkpointing=model.gradient_runner.gradient_checkpointing,
        micro_batch_size=model.gradient_runner.micro_batch_size,
    )
    throughput = measure_throughput(model.device, model.dtype)
    return throughput.estimate_seconds_per_cost(cost, settings, batch_size)


def _time_action(action: Callable[[], object], device: torch.device) -> float:
    """Return the median time of `action`, after one call that selects the kernels."""
    samples: list[float] = []
    while len(samples) <= _SAMPLE_COUNT and sum(samples[1:]) < _MAX_PROBE_SECONDS:
        start_time = perf_counter()
        action()
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        samples.append(perf_counter() - start_time)
    return statistics.median(samples[1:])
