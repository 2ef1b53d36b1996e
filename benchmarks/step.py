"""Time the image step and the surrogate step of `standard`, beside a plain diffusers loop.

Both loops compute the denoising objective alone, in the same precision, each in its own process.
A GPU processes four images, and a CPU one.
Without `--model`, the model is Stable Diffusion 1.5 with random weights.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import peft
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from full_size import add_model_arguments, open_model_directory
from isolation import describe_device, get_peak_resident_bytes, run_isolated
from PIL import Image
from transformers import CLIPTextModel

from metacloak import PRESETS
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.algorithm import CloakOptimizer
from metacloak.cloak.schedule import count_work_units
from metacloak.cloak.surrogate_pool import SurrogatePool
from metacloak.diffusion.devices import choose_device, choose_dtype
from metacloak.diffusion.loading import load_model
from metacloak.progress import ProgressTracker, Workload

RESOLUTION = 512


class Trial(NamedTuple):
    """The model, the device and the length of a measurement."""

    model_directory: Path
    device: torch.device
    dtype: torch.dtype
    image_count: int
    steps_per_round: int
    round_count: int
    warm_up_count: int
    """Rounds that are not timed. A GPU captures its graphs in them."""
    trains_surrogate: bool = True
    read_clock: Callable[[], float] = time.perf_counter


class Timing(NamedTuple):
    """The median seconds of each kind of step, or NaN if it was not run."""

    image_seconds: float
    surrogate_seconds: float
    peak_bytes: int
    graph_seconds: float = 0.0
    """The part of `image_seconds` in which the GPU replays a CUDA graph."""


def make_trial(model_directory: Path, device_name: str, precision: str = "auto") -> Trial:
    """Return the standard measurement of `model_directory` on `device_name`, in `precision`."""
    device = choose_device(device_name)
    lengths = (1, 1, 1, 0) if device.type == "cpu" else (4, 10, 6, 1)
    return Trial(model_directory, device, choose_dtype(device, precision), *lengths)


def make_optimizer(trial: Trial, progress: ProgressTracker) -> CloakOptimizer:
    """Return the optimizer of `standard` for 4:3 images of both orientations, ready to step."""
    steps = trial.round_count * trial.steps_per_round
    settings = PRESETS["standard"].settings
    overrides = {f"objectives.{name}.weight": 0 for name in settings.objectives}
    overrides |= {"steps": steps, "steps_per_round": trial.steps_per_round, "pool_steps": 0}
    if not trial.trains_surrogate:
        overrides |= {"look_ahead": 0, "surrogate_steps": 0}
    settings = settings.apply_overrides(overrides)
    model = load_model(str(trial.model_directory), trial.device, dtype=trial.dtype)
    pixels = np.random.default_rng(0).integers(256, size=(768, 1024, 3), dtype=np.uint8)
    images = [Image.fromarray(np.rot90(pixels, index)) for index in range(trial.image_count)]
    perturbations = [AdditivePerturbation(image, model.resolution, settings) for image in images]
    generator = torch.Generator().manual_seed(0)
    class_moments = [torch.rand(2, *model.latent_shape, generator=generator)]
    pool = SurrogatePool(model, settings, "person", class_moments, generator)
    unit_counts = count_work_units([1] * trial.image_count, settings)
    progress.set_workloads({unit: Workload(count, 1) for unit, count in unit_counts.items()})
    optimizer = CloakOptimizer([pool], perturbations, settings, generator, progress)
    list(optimizer.initialize_pools())
    return optimizer


def time_product_loop(trial: Trial) -> Timing:
    """Time whole rounds of the optimizer, so an image step includes its part of their set-up."""
    progress = ProgressTracker()
    events = make_optimizer(trial, progress).optimize_perturbations()
    image_seconds, surrogate_seconds, graph_seconds = [], [], []
    training_step_count = 1 if trial.trains_surrogate else 0
    for _ in range(trial.round_count):
        time_steps(trial, partial(next, events), training_step_count)  # the look-ahead
        with record_graph_replays() as replays:
            image_seconds.append(time_steps(trial, partial(next, events), trial.steps_per_round))
        milliseconds = sum(start.elapsed_time(end) for start, end in replays)
        graph_seconds.append(milliseconds / 1000 / trial.steps_per_round)
        surrogate_seconds.append(time_steps(trial, partial(next, events), training_step_count))
    assert progress.completed_counts["image step"] == trial.round_count * trial.steps_per_round
    image, surrogate, graph = (
        statistics.median(seconds[trial.warm_up_count :])
        for seconds in (image_seconds, surrogate_seconds, graph_seconds)
    )
    return Timing(image, surrogate, get_peak_bytes(trial), graph)


def time_steps(trial: Trial, take_step: Callable[[], object], step_count: int) -> float:
    """Return the mean seconds of `step_count` calls of `take_step` on the device of `trial`."""
    start_time = trial.read_clock()
    for _ in range(step_count):
        take_step()
    torch.get_device_module(trial.device).synchronize()
    return (trial.read_clock() - start_time) / step_count if step_count else math.nan


@contextmanager
def record_graph_replays() -> Generator[list[tuple[torch.cuda.Event, torch.cuda.Event]]]:
    """Yield a list that receives a start and an end event for each replay of a CUDA graph."""
    replays, replay_graph = [], torch.cuda.CUDAGraph.replay

    def replay_with_events(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay_graph(graph)
        end.record()
        replays.append((start, end))

    with patch.object(torch.cuda.CUDAGraph, "replay", replay_with_events):
        yield replays


def time_plain_loop(trial: Trial) -> Timing:
    """Time the loop of diffusers' LoRA DreamBooth example. It has no transforms or projection."""
    directory, device, dtype = trial.model_directory, trial.device, trial.dtype
    unet = UNet2DConditionModel.from_pretrained(directory / "unet")
    vae = AutoencoderKL.from_pretrained(directory / "vae")
    text_encoder = CLIPTextModel.from_pretrained(directory / "text_encoder")
    scheduler = DDPMScheduler.from_pretrained(directory / "scheduler")
    for network in unet, vae, text_encoder:
        network.requires_grad_(False).to(device, dtype)
    weights = []
    for network, targets in (unet, r".*\.to_(q|k|v|out\.0)"), (text_encoder, r".*_proj"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=targets), network)
        weights += [weight for weight in network.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(weights, 1e-4)
    images = torch.rand(trial.image_count, 3, RESOLUTION, RESOLUTION, device=device)
    training_images = torch.rand(2, 3, RESOLUTION, RESOLUTION, device=device)

    def compute_loss(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            latents = vae.encode(batch).latent_dist.sample() * vae.config.scaling_factor
            noise = torch.randn_like(latents)
            timesteps = torch.randint(1000, (len(batch),), device=device)
            text = text_encoder(torch.zeros(len(batch), 77, dtype=torch.long, device=device))[0]
            predicted = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
        return F.mse_loss(predicted.float(), noise.float())

    def take_image_step() -> None:
        (gradient,) = torch.autograd.grad(compute_loss(images.requires_grad_()), images)
        images.data = (images.data + gradient.sign() * 2 / 255).clamp(-1, 1)

    def take_surrogate_step() -> None:
        compute_loss(training_images).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def time_rounds(take_step: Callable[[], None], step_count: int) -> float:
        seconds = [time_steps(trial, take_step, step_count) for _ in range(trial.round_count)]
        return statistics.median(seconds[trial.warm_up_count :])

    image_seconds = time_rounds(take_image_step, trial.steps_per_round)
    surrogate_seconds = time_rounds(take_surrogate_step, 1 if trial.trains_surrogate else 0)
    return Timing(image_seconds, surrogate_seconds, get_peak_bytes(trial))


def get_peak_bytes(trial: Trial) -> int:
    """Return the peak of reserved CUDA memory or, if `trial` is not on CUDA, of resident memory."""
    if trial.device.type == "cuda":
        return torch.cuda.max_memory_reserved(trial.device)
    return get_peak_resident_bytes()


def compare_loops(trial: Trial) -> tuple[Timing, Timing]:
    """Return the timings of the plain loop and of the product for `trial`."""
    return run_isolated(time_plain_loop, trial), run_isolated(time_product_loop, trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--image-only", action="store_true", help="skip the surrogate steps")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    with open_model_directory(arguments) as directory:
        trial = make_trial(directory, arguments.device, arguments.precision)
        trial = trial._replace(trains_surrogate=not arguments.image_only)
        if arguments.cpu_time:
            trial = trial._replace(read_clock=time.process_time)
        plain, product = compare_loops(trial)
    print(f"{describe_device(arguments.device)}, {trial.dtype}, torch {torch.__version__}\n")
    print("| Loop | Image step | Surrogate step | Peak memory |\n|---|---|---|---|")
    for name, (image, surrogate, peak_bytes, _) in ("plain", plain), ("metacloak", product):
        print(f"| {name} | {image:.3g} s | {surrogate:.3g} s | {peak_bytes / 1e9:.1f} GB |")
    print(f"\nImage step speedup: {plain.image_seconds / product.image_seconds:.2f}")
    if product.graph_seconds:
        print(f"Outside the CUDA graph: {1 - product.graph_seconds / product.image_seconds:.1%}")


if __name__ == "__main__":
    main()
