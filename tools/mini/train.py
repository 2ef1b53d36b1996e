"""Rebuild the miniature and its sample subjects: `python tools/mini/train.py CHECKPOINT_DIR`."""

import argparse
import json
from pathlib import Path

import torch
from architectures import ARCHITECTURES
from autoencoder import train_autoencoder
from dataset import generate_dataset
from denoiser import train_denoiser
from diffusers import StableDiffusionPipeline

from metacloak import mini
from metacloak.mini.portraits import subject

METADATA = {"format": 1, "miniature": True, "learning_rate_scale": 25, "token_table_scale": 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, help="an interrupted run resumes from here")
    parser.add_argument("--output", type=Path, default=mini.MODEL.parent)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", choices=ARCHITECTURES, default="first")
    parser.add_argument("--portraits", type=int, default=40_000)
    parser.add_argument("--vae-steps", type=int, default=6000)
    parser.add_argument("--unet-steps", type=int, default=4500)
    args = parser.parse_args()
    args.checkpoints.mkdir(parents=True, exist_ok=True)

    shape = ARCHITECTURES[args.shape]
    data = generate_dataset(args.portraits, args.seed)
    torch.manual_seed(args.seed)
    vae = train_autoencoder(data.pixels, shape, args.vae_steps, args.checkpoints / "vae.pt")
    torch.manual_seed(args.seed)
    parts = train_denoiser(data, vae, shape, args.unet_steps, args.checkpoints / "unet.pt")
    pipeline = StableDiffusionPipeline(
        vae=vae, **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )
    directory = args.output / mini.MODEL.name
    for part in pipeline.vae, pipeline.unet, pipeline.text_encoder:
        part.half()
    pipeline.save_pretrained(directory)
    (directory / "metacloak.json").write_text(json.dumps(METADATA, indent=2) + "\n")

    for seed in 1, 2, 3:
        subject_directory = args.output / mini.SAMPLES.name / f"subject-{seed}"
        subject_directory.mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(subject(seed), 1):
            image.save(subject_directory / f"{index}.png")


if __name__ == "__main__":
    main()
