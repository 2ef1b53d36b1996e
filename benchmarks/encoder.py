"""Measure the miniature VAE's reconstruction, and how far a perturbation moves its latents."""

import argparse

import torch
from torch import Tensor

from metacloak.diffusion.loading import load_autoencoder
from metacloak.imaging.transforms import image_to_tensor
from metacloak.mini.portraits import subject

STEP_COUNT, STEP_SIZE = 100, 2 / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--radius", type=int, default=11)
    args = parser.parse_args()
    autoencoder, radius = load_autoencoder(args.model, torch.device("cpu")), args.radius / 255
    portraits = (subject(seed, 1, autoencoder.resolution)[0] for seed in range(101, 117))
    images = torch.stack([image_to_tensor(portrait) for portrait in portraits])
    latents = autoencoder.encode(images)[:, 0]
    squared_errors = (autoencoder.decode(latents).clamp(0, 1) - images).square().mean((1, 2, 3))
    print(f"Reconstruction: {-10 * squared_errors.log10().mean():.1f} dB")

    def measure_shift(delta: Tensor) -> Tensor:
        difference = autoencoder.encode((images + delta).clamp(0, 1))[:, 0] - latents
        return (difference.flatten(1).norm(dim=1) / latents.flatten(1).norm(dim=1)).mean()

    delta = radius * torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).sign()
    print(f"Random signs move the latents by {measure_shift(delta):.2f} of their norm")
    for _ in range(STEP_COUNT):
        (gradient,) = torch.autograd.grad(measure_shift(delta.requires_grad_()), delta)
        delta = (delta.detach() + STEP_SIZE * gradient.sign()).clamp(-radius, radius)
    print(f"An attack of {STEP_COUNT} sign steps moves them by {measure_shift(delta):.2f}")


if __name__ == "__main__":
    main()
