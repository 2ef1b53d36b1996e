"""DDIM sampling with classifier-free guidance, on latents."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

GUIDANCE_SCALE, XL_GUIDANCE_SCALE = 7.5, 5.0
"""The defaults of diffusers' pipelines."""

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Returns the UNet's output for noisy latents, timesteps and prompt embeddings."""


def select_timesteps(scheduler: Any, step_count: int, strength: float = 1.0) -> Tensor:
    """Set `scheduler` to `step_count` steps, and return the last fraction `strength` of them."""
    scheduler.set_timesteps(step_count)
    timesteps: Tensor = scheduler.timesteps[-max(1, round(strength * step_count)) :]
    return timesteps


def denoise_latents(
    denoiser: Denoiser,
    scheduler: Any,
    latents: Tensor,
    timesteps: Tensor,
    text: Tensor,
    guidance_scale: float | None = None,
) -> Tensor:
    """Return the clean latents, differentiably.

    Args:
        denoiser: The UNet.
        scheduler: A diffusers scheduler.
        latents: The noisy latents at the first of `timesteps`.
        timesteps: The result of `select_timesteps`.
        text: A prompt embedding for each of `latents`. With guidance, as many unconditional
            embeddings precede these.
        guidance_scale: The classifier-free guidance, or None for no guidance.
    """
    for timestep in timesteps:
        if guidance_scale is None:
            prediction = denoiser(latents, timestep, text)
        else:
            predictions = denoiser(latents.repeat(2, 1, 1, 1), timestep, text)
            unconditional, conditional = predictions.chunk(2)
            prediction = unconditional + guidance_scale * (conditional - unconditional)
        latents = scheduler.step(prediction, timestep, latents).prev_sample
    return latents
