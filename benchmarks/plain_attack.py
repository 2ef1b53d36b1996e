"""The baseline of the preset `laptop`: 100 sign steps on the VAE's encoder, with no transforms."""

import statistics
import time
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import load_file, save_file

from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.model_files import ALIASES
from metacloak.imaging.transforms import image_to_tensor, tensor_to_image

STEP_COUNT, RADIUS, STEP_SIZE = 100, 11 / 255, 1 / 255


def run_plain_attack(
    autoencoder: Autoencoder, original: Image.Image, state_path: Path
) -> Image.Image:
    """Maximize the shift of the posterior mean of `original`. Resumes from `state_path`."""
    clean = image_to_tensor(original.convert("RGB"))[None].to(autoencoder.device)
    clean_latents = autoencoder.encode(clean)[:, 0]
    noise = torch.rand(clean.shape, generator=torch.Generator().manual_seed(0))
    state = {"delta": (2 * noise - 1) * STEP_SIZE, "step": torch.tensor(0)}
    if state_path.exists():
        state = load_file(state_path)
    delta = state["delta"].to(autoencoder.device, copy=True)
    for step in range(int(state["step"]), STEP_COUNT):
        latents = autoencoder.encode(clean + delta.requires_grad_())[:, 0]
        (gradient,) = torch.autograd.grad((latents - clean_latents).square().sum(), delta)
        delta = (delta.detach() + STEP_SIZE * gradient.sign()).clamp(-RADIUS, RADIUS)
        delta = (clean + delta).clamp(0, 1) - clean
        save_file({"delta": delta.cpu().contiguous(), "step": torch.tensor(step + 1)}, state_path)
    return tensor_to_image((clean + delta)[0])


def time_plain_gradient(original: Image.Image, device: torch.device, repeat_count: int) -> float:
    """Return the median seconds of an encoder gradient in plain eager float32 diffusers."""
    vae = AutoencoderKL.from_pretrained(ALIASES["sd-vae"]).requires_grad_(False).to(device)
    image = (2 * image_to_tensor(original.convert("RGB"))[None] - 1).to(device).requires_grad_()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        (gradient,) = torch.autograd.grad(vae.encode(image).latent_dist.mean.square().sum(), image)
        gradient.cpu()  # waits for a GPU
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
