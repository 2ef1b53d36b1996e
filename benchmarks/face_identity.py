"""Judge cloaked portraits with dlib's recognizer, as written and after each purifier."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from dlib_recognizer import MATCH_DISTANCE, DlibRecognizer
from markdown_table import format_table
from PIL import Image, ImageFilter

from metacloak.cache import compute_digest, load_cached_image, save_cached_image
from metacloak.diffusion.loading import load_autoencoder
from metacloak.faces.detection import load_face_detector
from metacloak.purifiers.autoencoding import reconstruct_image
from metacloak.purifiers.basic import compress_and_halve, convert_to_grayscale, run_adverse_cleaner
from metacloak.purifiers.cropping import crop_to_face

Pair = tuple[Path, Path]
"""A clean image and its protected copy."""
Purifier = Callable[[Image.Image], Image.Image]


class IdentityJudge:
    """Compares each image with the other clean images of its subject."""

    def __init__(self, subjects: Sequence[Sequence[Path]], detector_name: str) -> None:
        self._recognizer, self.detect_faces = DlibRecognizer(), load_face_detector(detector_name)
        self._references = {}
        for paths in subjects:
            descriptors = {path: self._describe(read_rgb(path), read_rgb(path)) for path in paths}
            for path in paths:
                self._references[path] = [descriptors[other] for other in paths if other != path]

    def measure_distance(self, clean_path: Path, image: Image.Image, control: Image.Image) -> float:
        """Return the mean distance of `image` from the references of `clean_path`.

        The face is located in `control`, so a failed detection does not count as protection.
        """
        differences = self._references[clean_path] - self._describe(image, control)
        return float(np.linalg.norm(differences, axis=1).mean())

    def _describe(self, image: Image.Image, control: Image.Image) -> np.ndarray:
        face = max(self.detect_faces(control), key=lambda face: face.side)
        box = self._recognizer.locate_face(control, face)
        return self._recognizer.compute_descriptor(image.resize(control.size), box)


def format_identity_tables(
    cloaks: Mapping[str, Sequence[Pair]],
    judge: IdentityJudge,
    vae_image_count: int,
    device: torch.device,
    cache_directory: Path,
) -> str:
    """Return the matches of each of `cloaks`, and the fraction of its effect that purifiers leave.

    The effect is the distance that the cloak adds, with the clean image purified alike. The VAE
    round trip is slow, and runs on `vae_image_count` evenly spaced images.
    """
    get_autoencoder = cache(partial(load_autoencoder, "sdxl-vae", device))

    def reconstruct_cached(image: Image.Image) -> Image.Image:
        path = cache_directory / f"{compute_digest(image)}.png"
        if not path.exists():
            save_cached_image(reconstruct_image(image, get_autoencoder()), path)
        return load_cached_image(path)

    purifiers: dict[str, Purifier] = {
        "As written": lambda image: image,
        "JPEG 75, halved": compress_and_halve,
        "Blur": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
        "AdverseCleaner": run_adverse_cleaner,
        "Face crop": partial(crop_to_face, detect_faces=judge.detect_faces),
        "Grayscale": convert_to_grayscale,
        "SDXL VAE": reconstruct_cached,
    }

    @cache
    def purify_clean(name: str, path: Path) -> Image.Image:
        return purifiers[name](read_rgb(path)).convert("RGB")

    @cache
    def measure_distance(name: str, clean_path: Path, path: Path) -> float:
        control = purify_clean(name, clean_path)
        image = control if path == clean_path else purifiers[name](read_rgb(path)).convert("RGB")
        return judge.measure_distance(clean_path, image, control)

    def measure_effect(name: str, pairs: Sequence[Pair]) -> float:
        return sum(measure_distance(name, a, b) - measure_distance(name, a, a) for a, b in pairs)

    rows = []
    for label, all_pairs in cloaks.items():
        cells = []
        for name in purifiers:
            pairs = all_pairs
            if name == "SDXL VAE":
                count = 0 if "," in label or label == "released" else vae_image_count
                pairs = all_pairs[:: max(len(all_pairs) // max(count, 1), 1)][:count]
            if not pairs:
                cells.append("")
                continue
            distances = [measure_distance(name, *pair) for pair in pairs]
            match_count = sum(distance < MATCH_DISTANCE for distance in distances)
            cell = f"{match_count}/{len(pairs)} ({np.mean(distances):.2f})"
            if name != "As written" and label not in ("clean", "released"):
                cell += f" {measure_effect(name, pairs) / measure_effect('As written', pairs):.0%}"
            cells.append(cell)
        rows.append([label, *cells])
    return format_table(["Cloak", *purifiers], rows)


def read_rgb(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")
