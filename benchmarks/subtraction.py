"""Print how much of a cloak survives the purifier `subtract`. See docs/subtraction.md.

Usage: python benchmarks/subtraction.py [IMAGE ...]. Without images, it draws one portrait.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from kornia.metrics import ssim
from PIL import Image

from metacloak import PRESETS
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.face_perturbation import CANVAS_OFFSET, CANVAS_SIZE
from metacloak.cloak.lattice import RGB_TO_YCBCR, Lattice, mix_channels
from metacloak.cloak.upsampling import make_upsampling_matrix
from metacloak.faces.alignment import compute_alignment, make_translation
from metacloak.faces.face import Face
from metacloak.imaging.transforms import (
    compress_jpeg,
    image_to_tensor,
    resize_tensor,
    tensor_to_image,
)
from metacloak.imaging.writer import FORMATS
from metacloak.mini.portraits import subject
from metacloak.purifiers import subtraction

RESOLUTION = 64
RATIOS = 1.5, 3, 6
CASES = [
    *product(["standard"], RATIOS, [None, 98, 92, 75]),
    *product(["standard"], [1], [98, 92, 75]),
    *product(["face"], RATIOS, [None, 92, 75]),
    *product(["brightness", "signs"], [3], [None, 92, 75]),
]
"""The pattern, image pixels per pattern pixel, and the source's JPEG quality."""
COLUMNS = "before", "PNG", "JPEG", "WebP", "gain", "PSNR before", "PSNR", "SSIM before", "SSIM"


def make_source(image: Image.Image, ratio: float, quality: int | None) -> Image.Image:
    """Return the center of `image`, shrunk enough to lose its own lattice."""
    side = round(ratio * RESOLUTION)
    extent = min(min(image.size), max(0.45 * min(image.size), 1.3 * side))
    left, top = (image.width - extent) / 2, (image.height - extent) / 2.5
    box = left, top, left + extent, top + extent
    source = image.resize((side, side), Image.Resampling.LANCZOS, box)
    return compress_jpeg(source, quality) if quality else source


def make_face(ratio: float) -> Face:
    """Return a tilted face whose pattern is enlarged by `ratio` and covers the source."""
    center = ratio * RESOLUTION / 2
    offsets = np.array([-18 - 20j, 18 - 20j, 0, -15 + 20j, 15 + 20j]) * ratio * np.exp(0.15j)
    return Face(
        center, center, 80 * ratio, tuple((center + z.real, center + z.imag) for z in offsets)
    )


def make_perturbation(source: Image.Image, kind: str, ratio: float) -> AdditivePerturbation:
    """Return a cloak that has stepped to its limits along one random direction."""
    preset = {"face": "instant", "signs": "paper"}.get(kind, "standard")
    settings = PRESETS[preset].settings.apply_overrides({"radius": 11, "face_level": 0.4})
    if preset == "standard":  # without its faint budget, so that the pattern clips
        settings = settings.apply_overrides({"budget.level": 1, "budget.grain": 0.4})
    faces = [make_face(ratio)] if kind == "face" else []
    perturbation = AdditivePerturbation(source, RESOLUTION, settings, faces)
    batch = AdditiveBatch([perturbation], torch.device("cpu"))
    pattern = perturbation.face_perturbations[0] if faces else batch
    direction = torch.randn(pattern.delta.shape, generator=torch.Generator().manual_seed(0))
    if kind == "brightness":
        direction = direction[:, :1].expand_as(direction)
    for _ in range(6):
        pattern.apply_pgd_step(direction, 8)
    batch.store()
    return perturbation


@torch.no_grad()
def write_undefended(perturbation: AdditivePerturbation, source: Image.Image) -> Image.Image:
    """Return `source` plus the patterns, enlarged by plain interpolation."""
    matrix = subtraction.make_smoothstep_matrix(RESOLUTION, source.width)
    delta = matrix @ perturbation.delta @ matrix.T
    for face in perturbation.face_perturbations:
        face.add_to(delta.permute(1, 2, 0), face.compute_delta(), np.eye(3))
    return tensor_to_image((image_to_tensor(source) + delta.round() / 255).clamp(0, 1))


def subtract_face(image: Image.Image, ratio: float, lattice: Lattice | None) -> Image.Image:
    """Attack the face pattern, given its exact alignment."""
    to_canvas = make_translation(*CANVAS_OFFSET) @ compute_alignment(make_face(ratio))
    y, x = np.mgrid[: image.height, : image.width] + 0.5
    points = np.stack([x, y, np.ones_like(x)], -1) @ to_canvas[:2].T
    grid = torch.from_numpy(2 * points / CANVAS_SIZE - 1).float()[None]

    def render_pattern(pattern: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(pattern[None], grid, align_corners=False)[0]

    return subtraction.subtract_pattern(image, render_pattern, (CANVAS_SIZE,) * 2, ratio, lattice)


def compute_difference(image: Image.Image, source: Image.Image) -> torch.Tensor:
    """Return `image` minus `source` at the trainer's scale."""
    return resize_tensor(image_to_tensor(image) - image_to_tensor(source), (RESOLUTION,) * 2)


def measure_case(image: Image.Image, kind: str, ratio: float, quality: int | None) -> list[float]:
    """Return the values of `COLUMNS`. The attacker is given the source's true lattice."""
    source = make_source(image, ratio, quality)
    perturbation = make_perturbation(source, kind, ratio)
    before, after = write_undefended(perturbation, source), perturbation.apply_to_image(source)
    lattice = (
        Lattice((0, 0), (2, 2), *subtraction.get_standard_tables(quality)) if quality else None
    )
    direction = compute_difference(before, source)
    attack = partial(subtraction.subtract_cloak, resolution=RESOLUTION, lattice=lattice)
    if kind == "face":
        attack = partial(subtract_face, ratio=ratio, lattice=lattice)

    def measure_strength(image: Image.Image) -> float:
        return float((compute_difference(image, source) * direction).sum())

    outputs = [
        before,
        *(FORMATS[name].encode_and_decode(after) for name in ("png", "jpeg", "webp")),
    ]
    survivals = [measure_strength(attack(output)) / measure_strength(output) for output in outputs]
    if kind != "face":
        adapted = attack(after, make_matrix=make_upsampling_matrix)
        survivals[1] = min(survivals[1], measure_strength(adapted) / measure_strength(after))
    clean, pair = image_to_tensor(source), [image_to_tensor(before), image_to_tensor(after)]
    psnrs = [float(-10 * (each - clean).square().mean().log10()) for each in pair]
    ssims = [float(ssim(each[None], clean[None], 11).mean()) for each in pair]
    return [*survivals, measure_strength(after) / measure_strength(before), *psnrs, *ssims]


def measure_chroma_leak(image: Image.Image) -> list[float]:
    """Return what a denoiser leaves of a brightness pattern, without and with chroma as a guide.

    The denoiser is a high-pass filter at the trainer's scale, with the gain that an oracle picks.
    """
    source = make_source(image, 3, None)
    protected = make_perturbation(source, "brightness", 3).apply_to_image(source)
    delta = compute_difference(protected, source).mean(0).flatten()
    planes = mix_channels(
        RGB_TO_YCBCR, 255 * resize_tensor(image_to_tensor(protected), (RESOLUTION,) * 2)
    )

    def apply_box_filter(values: torch.Tensor, side: int) -> torch.Tensor:
        return F.avg_pool2d(values, side, 1, side // 2, count_include_pad=False)

    luma, chroma = (planes - apply_box_filter(planes, 5)).split([1, 2])
    covariance = apply_box_filter(chroma[:, None] * chroma, 9).permute(
        2, 3, 0, 1
    ) + 0.1 * torch.eye(2)
    slopes = torch.linalg.solve(covariance, apply_box_filter(luma * chroma, 9).permute(1, 2, 0))
    guided = luma - (slopes.permute(2, 0, 1) * chroma).sum(0)
    return [
        1 - float(F.cosine_similarity(each.flatten(), delta, 0)) ** 2 for each in (luma, guided)
    ]


def print_table(images: list[Image.Image]) -> None:
    """Print the means over `images` as Markdown."""
    print(f"| Pattern | Ratio | Source | {' | '.join(COLUMNS)} |\n{'|---' * (3 + len(COLUMNS))}|")
    formats = ["{:.0%}"] * 4 + ["{:.2f}", "{:.1f}", "{:.1f}", "{:.3f}", "{:.3f}"]
    for kind, ratio, quality in CASES:
        means = np.mean([measure_case(image, kind, ratio, quality) for image in images], 0)
        cells = " | ".join(map(str.format, formats, means, strict=True))
        print(
            f"| {kind} | {ratio} | {f'JPEG {quality}' if quality else 'PNG'} | {cells} |",
            flush=True,
        )
    plain, guided = np.mean([measure_chroma_leak(image) for image in images], 0)
    print(f"\nA denoiser leaves {plain:.0%} of a brightness pattern, and {guided:.0%} with chroma.")


if __name__ == "__main__":
    images = [Image.open(name).convert("RGB") for name in sys.argv[1:]]
    print_table(images or subject(0, 1, 512))
