"""Measure the visibility of `paper` and `standard` on real images, and write a grid to inspect.

The default surrogate is Stable Diffusion's trained VAE with a small UNet of random weights. It is
cheap enough for a CPU, and gives the perturbation a real encoder's texture.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from markdown_table import format_table
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter
from skimage.data import astronaut

import metacloak
from metacloak import PRESETS, mini
from metacloak.diffusion.model_files import ALIASES
from metacloak.imaging.distortion import measure_mean_distortion

NO_TRAINING = {"surrogates": 1, "pool_steps": 0, "look_ahead": 0, "surrogate_steps": 0}
"""Training a surrogate of random weights would only cost time."""


def write_hybrid_model(directory: Path, resolution: int) -> None:
    """Write a pipeline of the trained VAE and a random UNet, unless `directory` has one."""
    if (directory / "model_index.json").exists():
        return
    from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel

    pipeline = StableDiffusionPipeline.from_pretrained(mini.MODEL)
    torch.manual_seed(0)
    # Without attention, whose cost would dominate at this size.
    overrides = {"in_channels": 4, "out_channels": 4, "sample_size": resolution // 8}
    overrides |= {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DConditionModel.from_config({**pipeline.unet.config, **overrides})
    pipeline.register_modules(unet=unet, vae=AutoencoderKL.from_pretrained(ALIASES["sd-vae"]))
    pipeline.save_pretrained(directory)


def make_hybrid_options(directory: Path, resolution: int, frame_step_count: int) -> dict:
    """Return keywords for `standard` on the hybrid model, with every identity step.

    The other objectives take `frame_step_count` larger steps, which fill the same budget.
    """
    write_hybrid_model(directory, resolution)
    standard = PRESETS["standard"].settings
    interval = max(standard.steps // frame_step_count, 1)
    settings = NO_TRAINING | {"step_size": min(standard.step_size * interval, 4)}
    settings["objectives.denoising.interval"] = interval
    settings["objectives.shift.interval"] = interval * standard.terms["shift"].interval
    return {"model": directory, "settings": settings}


def measure_local_deviation(original: Image.Image, protected: Image.Image) -> list[float]:
    """Return the change's local deviation in the flattest and in the most textured third."""

    def compute_deviation(values: np.ndarray) -> np.ndarray:
        mean, square = (gaussian_filter(values**power, (1.5, 1.5, 0)) for power in (1, 2))
        return np.sqrt((square - mean**2).mean(-1).clip(0))

    before, after = np.asarray(original, float), np.asarray(protected, float)
    deviations = compute_deviation(after - before).ravel()[compute_deviation(before).argsort(None)]
    flattest, _, most_textured = np.array_split(deviations, 3)
    return [flattest.mean(), most_textured.mean()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", type=Path, metavar="GRID.png")
    parser.add_argument("images", type=Path, nargs="*", help="besides scikit-image's astronaut")
    parser.add_argument("--model", help="another surrogate, which works at --resolution")
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    sources = [Image.fromarray(astronaut()).crop((100, 0, 356, 256)), *map(Image.open, args.images)]
    clean = [ImageOps.fit(image.convert("RGB"), (args.resolution,) * 2) for image in sources]
    grid_rows, table_rows = [clean], []
    with tempfile.TemporaryDirectory() as directory:
        if not args.model:
            write_hybrid_model(Path(directory), args.resolution)
        options = {"model": args.model or directory, "device": args.device, "steps": args.steps}
        options["face_detector"] = "haar"  # needs no download
        options["settings"] = NO_TRAINING | {"objectives.identity.weight": 0}
        for preset in "paper", "standard":
            result = metacloak.protect(clean, preset=preset, seed=0, **options)
            grid_rows.append([item.image for item in result.photos])
            pairs = list(zip(clean, grid_rows[-1], strict=True))
            distortion = measure_mean_distortion(pairs)
            deviations = np.mean([measure_local_deviation(*pair) for pair in pairs], 0).round(1)
            table_rows.append(
                [preset, f"{distortion.psnr:.1f}", f"{distortion.ssim:.3f}", *deviations]
            )
    Image.fromarray(np.vstack([np.hstack(row) for row in grid_rows])).save(args.grid)
    print(format_table(["", "PSNR", "SSIM", "Deviation, flat", "Deviation, textured"], table_rows))


if __name__ == "__main__":
    main()
