"""Rebuild the recognizer of the miniature's identity objective. It takes no arguments."""

import torch
import torch.nn.functional as F
from dataset import generate_dataset
from kornia.filters import gaussian_blur2d
from safetensors.torch import save_file
from train_judge import sample_smooth_noise, standardize_traits

from metacloak import mini
from metacloak.mini.recognizer import PortraitRecognizer

SEED = 2000  # differs from the miniature's and the judge's, so that it learns from other people
PORTRAIT_COUNT, BATCH_SIZE, STEP_COUNT, LEARNING_RATE = 10_000, 64, 3000, 4e-3


def main() -> None:
    data = generate_dataset(PORTRAIT_COUNT, SEED)
    traits = standardize_traits(data.identities)
    torch.manual_seed(SEED)
    recognizer = PortraitRecognizer().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(recognizer.parameters(), LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=STEP_COUNT, pct_start=0.1
    )
    for _ in range(STEP_COUNT):
        indices = torch.randint(PORTRAIT_COUNT, (BATCH_SIZE,))
        images, sigma = data.pixels[indices] / 255, 0.3 + 1.5 * torch.rand(()).item()
        images[::2] = gaussian_blur2d(images[::2], 7, (sigma, sigma))
        images += 0.08 * torch.rand(BATCH_SIZE, 1, 1, 1) * sample_smooth_noise(BATCH_SIZE, 3, 32)
        embeddings = recognizer(images.clamp(0, 1).contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        F.mse_loss(embeddings, traits[indices]).backward()
        optimizer.step()
        scheduler.step()
    weights = recognizer.half().state_dict()
    save_file({name: value.contiguous() for name, value in weights.items()}, mini.RECOGNIZER)


if __name__ == "__main__":
    main()
