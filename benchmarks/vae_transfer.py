"""Measure how far `laptop`'s encoder attack moves the latents of sd-vae and of sdxl-vae.

It cloaks scikit-image's astronaut for sd-vae alone and for both, with trained weights.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from markdown_table import format_table
from PIL import Image
from skimage.data import astronaut

import metacloak
from metacloak.diffusion.loading import load_autoencoder
from metacloak.diffusion.model_files import open_model_files
from metacloak.imaging.transforms import compress_jpeg, image_to_tensor

VAE_NAMES = "sd-vae", "sdxl-vae"
WEIGHTS_FILENAME = "diffusion_pytorch_model.safetensors"


def link_vae(name: str, directory: Path, resolution: int) -> Path:
    """Make `directory` the VAE `name`, with a config that trains at `resolution`."""
    directory.mkdir()
    with open_model_files(name) as files:
        (directory / WEIGHTS_FILENAME).symlink_to(files.directory / WEIGHTS_FILENAME)
        config = json.loads((files.directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"sample_size": resolution}))
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=512, help="of both VAEs; not 256")
    args = parser.parse_args()
    original = Image.fromarray(astronaut()).resize((args.resolution,) * 2)
    with tempfile.TemporaryDirectory() as root:
        paths = {name: link_vae(name, Path(root, name), args.resolution) for name in VAE_NAMES}
        autoencoders = [load_autoencoder(str(path), torch.device("cpu")) for path in paths.values()]
        rows = []
        for names in VAE_NAMES[:1], VAE_NAMES:
            start_time, models = time.process_time(), [paths[name] for name in names]
            options = {"preset": "laptop", "class_name": "object", "device": "cpu", "seed": 0}
            (result,) = metacloak.protect(original, model=models, **options).photos
            row = [" and ".join(names), f"{time.process_time() - start_time:.0f}"]
            pair = [image_to_tensor(compress_jpeg(item, 75)) for item in (original, result.image)]
            for autoencoder in autoencoders:
                clean, protected = autoencoder.encode(torch.stack(pair))[:, 0]
                row.append(f"{(protected - clean).norm() / clean.norm():.2f}")
            rows.append([*row, f"{result.distortion.psnr:.1f}"])
    shift_titles = [f"Shift in {name}" for name in VAE_NAMES]
    print(format_table(["Cloaked for", "CPU seconds", *shift_titles, "PSNR"], rows))


if __name__ == "__main__":
    main()
