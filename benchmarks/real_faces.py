"""Measure the presets on real faces with trained weights.

CLEAN has a directory of 512 x 512 px portraits for each person. Finished work is kept in OUTPUT,
so the same command resumes. Use a new OUTPUT after a change to the code.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from face_identity import IdentityJudge, Pair, format_identity_tables, read_rgb
from markdown_table import format_table
from PIL import Image, ImageOps
from plain_attack import STEP_COUNT, run_plain_attack, time_plain_gradient
from skimage.color import deltaE_ciede2000, rgb2lab
from visibility import make_hybrid_options

import metacloak
from metacloak.cloak.skin import estimate_skin_mask
from metacloak.diffusion.devices import choose_device
from metacloak.diffusion.loading import load_autoencoder
from metacloak.faces.detection import load_face_detector
from metacloak.imaging.distortion import measure_distortion
from metacloak.imaging.transforms import compress_jpeg, image_to_tensor

PARTS = "visibility", "identity", "encoder", "plain", "speed"
PHONE_IMAGE_SIZE = 3024, 4032
TRAINER_SIZES = 512, 768, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path, metavar="CLEAN")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--released", type=Path, help="other cloaks of CLEAN, as noisy_NAME files")
    parser.add_argument("--face-model", default="sface")
    parser.add_argument("--face-detector", default="yunet")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--laptop-count", type=int, default=4, help="images of each person")
    parser.add_argument("--standard-count", type=int, default=4, help="images of each person")
    parser.add_argument("--standard-steps", type=int, default=300, help="steps of the frame")
    parser.add_argument("--vae-count", type=int, default=16, help="images for the VAE purifier")
    parser.add_argument("--encoder-count", type=int, default=1, help="images for the latent shift")
    parser.add_argument("--timed-gradients", type=int, default=STEP_COUNT)
    args = parser.parse_args()
    os.environ["METACLOAK_CACHE"] = str(args.output / "cache")
    subjects = [sorted(path.glob("*.png")) for path in sorted(args.clean.glob("*/"))]
    device = choose_device(args.device)
    print(f"Device: {device}. Face model: {Path(args.face_model).name}.\n")
    if "speed" in args.parts:
        print_speed_table(args, subjects[0][0])
    cloaks = make_cloaks(args, subjects) if set(args.parts) != {"speed"} else {}
    if "visibility" in args.parts:
        print_visibility_table(cloaks, args.face_detector)
    if "identity" in args.parts:
        judge, directory = IdentityJudge(subjects, args.face_detector), args.output / "purified"
        print("Images that dlib matches (mean distance), and the remaining fraction of the effect")
        print(format_identity_tables(cloaks, judge, args.vae_count, device, directory), flush=True)
    if "encoder" in args.parts:
        print_encoder_table(args, cloaks)


def make_cloaks(args: argparse.Namespace, subjects: Sequence[list[Path]]) -> dict[str, list[Pair]]:
    """Return the pairs of each row. `protect` skips the images that it has finished."""
    all_paths = [path for paths in subjects for path in paths]
    cloaks = {"clean": [(path, path) for path in all_paths]}
    if args.released:
        cloaks["released"] = [
            (path, args.released / path.parent.name / f"noisy_{path.name}") for path in all_paths
        ]
    runs = {
        "instant": ({"preset": "instant"}, None),
        "instant, low": ({"preset": "instant", "visibility": "low"}, None),
        "instant, high": ({"preset": "instant", "visibility": "high"}, None),
        "laptop": ({"preset": "laptop"}, args.laptop_count),
    }
    if args.standard_count:
        options = make_hybrid_options(args.output / "hybrid", 512, args.standard_steps)
        runs["standard"] = options, args.standard_count
    shared = {"face_model": args.face_model, "face_detector": args.face_detector, "seed": 1}
    for label, (options, image_count) in runs.items():
        for paths in filter(None, (paths[:image_count] for paths in subjects)):
            output_directory = args.output / label.replace(", ", "-") / paths[0].parent.name
            result = metacloak.protect(
                paths, output_directory, device=args.device, **options, **shared
            )
            if len(result.photos) != len(paths):
                raise SystemExit(f"Some images were not protected: {result.not_protected}")
            cloaks.setdefault(label, []).extend((item.source, item.path) for item in result.photos)
    return cloaks


def print_visibility_table(cloaks: dict[str, list[Pair]], detector_name: str) -> None:
    """Print PSNR, SSIM, and the mean CIEDE2000 color difference on skin and elsewhere."""
    detect_faces, rows = load_face_detector(detector_name), []
    for label, pairs in cloaks.items():
        if label == "clean":
            continue
        values = []
        for clean, protected in (map(read_rgb, pair) for pair in pairs):
            distortion = measure_distortion(clean, protected)
            skin = estimate_skin_mask(image_to_tensor(clean), detect_faces(clean), 1)[0].numpy()
            difference = deltaE_ciede2000(
                rgb2lab(np.asarray(clean)), rgb2lab(np.asarray(protected))
            )
            means = (np.average(difference, weights=weights) for weights in (skin, 1 - skin))
            values.append([distortion.psnr, distortion.ssim, *means])
        (psnr, ssim, on_skin, elsewhere), lowest = np.mean(values, 0), np.min(values, 0)
        cells = f"{psnr:.1f} ({lowest[0]:.1f})", f"{ssim:.3f} ({lowest[1]:.3f})"
        rows.append([label, len(pairs), *cells, f"{on_skin:.2f}", f"{elsewhere:.2f}"])
    header = "Cloak", "Images", "PSNR (lowest)", "SSIM (lowest)", "ΔE, skin", "ΔE, elsewhere"
    print(format_table(header, rows), end="\n\n", flush=True)


def print_encoder_table(args: argparse.Namespace, cloaks: dict[str, list[Pair]]) -> None:
    """Print the shift of the posterior mean, relative to the clean image's, after JPEG 75."""
    autoencoder, pairs = load_autoencoder("sd-vae", choose_device(args.device)), cloaks["laptop"]
    clean_paths = [clean for clean, _ in pairs[: args.encoder_count]]
    copies = {label: dict(cloaks[label]) for label in ("laptop", "released") if label in cloaks}
    if "plain" in args.parts:
        directory = args.output / "plain"
        directory.mkdir(exist_ok=True)
        copies["plain attack"] = {
            path: directory / f"{index}.png" for index, path in enumerate(clean_paths)
        }
        for clean, path in copies["plain attack"].items():
            run_plain_attack(autoencoder, read_rgb(clean), path.with_suffix(".safetensors")).save(
                path
            )

    def encode_image(path: Path, size: int) -> np.ndarray:
        image = compress_jpeg(read_rgb(path), 75).resize((size, size), Image.Resampling.BICUBIC)
        return autoencoder.encode(image_to_tensor(image)[None])[0, 0].cpu().numpy()

    shifts = {label: {size: [] for size in TRAINER_SIZES} for label in copies}
    for clean in clean_paths:
        for size in TRAINER_SIZES:
            clean_latents = encode_image(clean, size)
            for label, paths in copies.items():
                difference = encode_image(paths[clean], size) - clean_latents
                shifts[label][size].append(
                    np.linalg.norm(difference) / np.linalg.norm(clean_latents)
                )
    rows = (
        [label, *(f"{np.mean(v):.2f}" for v in sizes.values())] for label, sizes in shifts.items()
    )
    print(format_table(["Shift", *(f"{size} px" for size in TRAINER_SIZES)], rows), flush=True)


def print_speed_table(args: argparse.Namespace, portrait: Path) -> None:
    """Time whole commands, start-up included."""
    image = read_rgb(portrait)
    with tempfile.TemporaryDirectory() as directory:
        phone_image_path = Path(directory, "phone.jpg")
        enlarged = ImageOps.fit(image, PHONE_IMAGE_SIZE)
        noise = np.random.default_rng(0).normal(0, 3, (*PHONE_IMAGE_SIZE[::-1], 1))
        Image.fromarray((enlarged + noise).clip(0, 255).astype("B")).save(
            phone_image_path, quality=92
        )
        commands = {
            "instant, 512 px": ("instant", portrait),
            "instant, 12 MP": ("instant", phone_image_path),
            "laptop, 512 px": ("laptop", portrait),
        }
        results = {
            label: time_command(args, preset, path, Path(directory, str(index)))
            for index, (label, (preset, path)) in enumerate(commands.items())
        }
    # Timed last, because a child process inherits its parent's peak memory.
    gradient_seconds = time_plain_gradient(image, choose_device(args.device), args.timed_gradients)
    print(f"\nOne plain gradient, median of {args.timed_gradients}: {gradient_seconds:.1f} s")
    rows = []
    for label, (seconds, peak_bytes) in results.items():
        ratio = seconds / (STEP_COUNT * gradient_seconds)
        rows.append([label, f"{seconds:.1f}", f"{peak_bytes / 1e9:.1f} GB", f"{ratio:.3f}"])
    print(
        format_table(
            ["Command", "Seconds", "Peak memory", f"Of {STEP_COUNT} plain gradients"], rows
        )
    )


def time_command(
    args: argparse.Namespace, preset: str, image_path: Path, directory: Path
) -> tuple[float, int]:
    """Return the wall time and the peak resident bytes of `protect`, on Linux."""
    command = [sys.executable, "-m", "metacloak", "protect", image_path, "-o", directory / "output"]
    command += ["--preset", preset, "--device", args.device, "--json"]
    command += ["--face-model", args.face_model, "--face-detector", args.face_detector]
    environment = os.environ | {"METACLOAK_CACHE": str(directory / "cache")}
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    record = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or not json.loads(record)["photos"]:
        raise SystemExit(f"The command failed: {command}")
    return time.perf_counter() - start_time, 1024 * usage.ru_maxrss


if __name__ == "__main__":
    main()
