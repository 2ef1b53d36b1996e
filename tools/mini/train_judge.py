"""Rebuild the miniature's judge: `python tools/mini/train_judge.py CHECKPOINT_DIR`."""

import argparse
from dataclasses import fields
from pathlib import Path

import torch
import torch.nn.functional as F
from dataset import generate_dataset
from fitting import fit_model
from kornia.filters import gaussian_blur2d
from safetensors.torch import save_file
from torch import Tensor

from metacloak import mini
from metacloak.mini.classifier import SIZE, PortraitClassifier
from metacloak.mini.portraits import PortraitTraits

SEED = 1000  # not the miniature's: the judge learns from other people
BATCH_SIZE, DISTORTED_COUNT, FACELESS_COUNT = 48, 20, 4


def standardize_traits(identities: Tensor) -> Tensor:
    """Identity numbers as they show in a portrait, each with mean 0 and deviation 1."""
    traits = dict(zip((field.name for field in fields(PortraitTraits)), identities.T, strict=True))
    traits["hair_length"] = traits["hair_length"].clamp(min=0.3)
    for name in "glasses", "beard":
        traits[name] = (traits[name] > 0.7).float()
    table = torch.stack(list(traits.values()), 1)
    return (table - table.mean(0)) / table.std(0)


def sample_smooth_noise(count: int, channels: int, max_grid_size: int) -> Tensor:
    """Smooth random noise, of one random scale."""
    grid_size = int(torch.randint(4, max_grid_size + 1, ()))
    return F.interpolate(torch.randn(count, channels, grid_size, grid_size), SIZE, mode="bilinear")


def distort_images(images: Tensor, amounts: Tensor) -> Tensor:
    """Warp and stain `images`. The target traits are unchanged, so distortion hides none."""
    count = len(images)
    mix = torch.rand(count, 1, 1, 1)
    warp, stain = (
        amounts.view(-1, 1, 1, 1) * (2 * fraction).clamp(max=1) for fraction in (mix, 1 - mix)
    )
    identity_grid = F.affine_grid(torch.eye(2, 3).expand(count, 2, 3), list(images.shape), False)
    flow = 0.1 * warp * sample_smooth_noise(count, 2, 16).movedim(1, -1)
    warped = F.grid_sample(images, identity_grid + flow, padding_mode="border", align_corners=False)
    return warped + 0.2 * stain * (
        sample_smooth_noise(count, 1, 48) + torch.rand(()) * sample_smooth_noise(count, 3, 48)
    )


def shuffle_tiles(images: Tensor) -> Tensor:
    side = 2 ** int(torch.randint(2, 5, ()))
    tiles = F.unfold(images, side, stride=side)
    shuffled = F.fold(tiles[..., torch.randperm(tiles.shape[-1])], SIZE, side, stride=side)
    shuffled[0] = torch.rand(3, 1, 1) + 0.2 * torch.rand(()) * sample_smooth_noise(1, 3, 32)[0]
    return shuffled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, help="an interrupted run resumes from here")
    directory = parser.parse_args().checkpoints
    directory.mkdir(parents=True, exist_ok=True)
    data = generate_dataset(20_000, SEED)
    all_traits = standardize_traits(data.identities)
    torch.manual_seed(SEED)
    judge = PortraitClassifier()

    def compute_loss() -> Tensor:
        indices = torch.randint(len(all_traits), (BATCH_SIZE,))
        images, traits, face = (
            data.pixels[indices] / 255,
            all_traits[indices],
            torch.ones(BATCH_SIZE),
        )
        with torch.autocast("cpu", enabled=False):
            amounts = torch.rand(DISTORTED_COUNT)
            images[:DISTORTED_COUNT], face[:DISTORTED_COUNT] = (
                distort_images(images[:DISTORTED_COUNT], amounts),
                1 - amounts,
            )
            images[-FACELESS_COUNT:] = shuffle_tiles(images[-FACELESS_COUNT:])
            traits[-FACELESS_COUNT:], face[-FACELESS_COUNT:] = 0, 0
            # A soft, grainy or contrasty image still shows a face.
            sigma = 0.3 + 1.7 * torch.rand(()).item()
            images[::3] = gaussian_blur2d(images[::3], 7, (sigma, sigma))
            images[::2] += (
                0.06 * torch.rand(BATCH_SIZE // 2, 1, 1, 1) * torch.randn_like(images[::2])
            )
            images = 0.5 + (images - 0.5) * (1 + 0.1 * torch.randn(BATCH_SIZE, 1, 1, 1))
        predicted, logit = judge(images.clamp(0, 1).contiguous(memory_format=torch.channels_last))
        return F.mse_loss(predicted, traits) + F.binary_cross_entropy_with_logits(logit, face)

    fit_model(judge, compute_loss, 4000, 3e-3, directory / "judge.pt")
    weights = judge.half().state_dict()
    save_file({name: value.contiguous() for name, value in weights.items()}, mini.JUDGE)


if __name__ == "__main__":
    main()
