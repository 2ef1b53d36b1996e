"""Measure the time and memory that an image's size costs, on the miniature and the CPU."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from isolation import get_peak_resident_bytes, run_isolated
from PIL import Image

import metacloak
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS, write_image_file
from metacloak.mini.portraits import subject

SIZES = (512, 384), (4032, 3024), (8064, 6048)


def write_test_image(path: Path, size: tuple[int, int], seed: int = 0) -> None:
    """Write a portrait of `size` to `path`, with noise from `seed` to compress like a photo."""
    smooth = np.asarray(subject(0, 1, 512)[0].resize(size), np.int16)
    noise = np.random.default_rng(seed).integers(-6, 7, smooth.shape, np.int16)
    Image.fromarray((smooth + noise).clip(0, 255).astype(np.uint8)).save(path, quality=92)


def time_reading_and_writing(path: Path) -> tuple[float, int]:
    """Return the seconds and peak bytes of reading, preparing and writing `path` at 512 px."""
    from metacloak.cloak.additive_perturbation import AdditivePerturbation  # imports torch

    start_time, settings = time.perf_counter(), metacloak.PRESETS["standard"].settings
    image = InputImage(path, path.name)
    perturbation = AdditivePerturbation(image.load_pixels(), 512, settings)
    perturbation.delta.data.uniform_(-11, 11)
    content = FORMATS["png"].encode(perturbation.apply_to_image(image.load_pixels()))
    write_image_file(content, path.with_suffix(".png"), overwrite=True)
    return time.perf_counter() - start_time, get_peak_resident_bytes()


def time_step(path: Path) -> float:
    """Return the median seconds of a step on the image at `path`."""
    events = metacloak.iter_protect(path, model="mini", steps=120, device="cpu")
    times = [time.perf_counter() for event in events if getattr(event, "stage", "") == "crafting"]
    return float(np.median(np.diff(times)))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["METACLOAK_CACHE"] = directory
        path = Path(directory, "image.jpg")
        for width, height in SIZES:
            run_isolated(write_test_image, path, (width, height))
            seconds, peak_bytes = run_isolated(time_reading_and_writing, path)
            step_seconds = run_isolated(time_step, path)
            print(
                f"{width} x {height}: reading and writing {seconds:.1f} s, "
                f"{peak_bytes / 1e9:.2f} GB with torch loaded; a step {1000 * step_seconds:.0f} ms"
            )


if __name__ == "__main__":
    main()
