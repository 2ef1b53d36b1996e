"""Procedural portraits: the training data of the miniature. None depicts anyone real."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

Color = NDArray[np.float64]

_SKINS = [(250, 218, 196), (226, 176, 138), (176, 122, 84), (108, 72, 52)]
_HAIRS = [(30, 26, 28), (88, 56, 36), (168, 78, 40), (218, 180, 104), (206, 204, 204)]
_IRISES = [(52, 32, 20), (112, 84, 36), (58, 120, 76), (70, 126, 196)]


@dataclass(frozen=True)
class PortraitTraits:
    """What stays the same in every image of one subject. Each number lies in [0, 1]."""

    skin: float
    blush: float
    hair_color: float
    hair_length: float
    hair_volume: float
    hairline: float
    parting: float
    face_width: float
    jaw: float
    eye_color: float
    eye_gap: float
    eye_size: float
    brows: float
    nose: float
    mouth: float
    glasses: float
    beard: float

    @classmethod
    def sample(cls, rng: np.random.Generator) -> PortraitTraits:
        return cls(*rng.random(len(fields(cls))).tolist())

    @property
    def values(self) -> tuple[float, ...]:
        return astuple(self)


def subject(seed: int, count: int = 4, size: int = 64) -> list[Image.Image]:
    """Return `count` images of the subject `seed`, of `size` pixels a side.

    The same seed gives the same scenes at every size.
    """
    rng = np.random.default_rng([seed, 1])
    identity = PortraitTraits.sample(rng)
    return [draw_portrait(identity, rng, size) for _ in range(count)]


def draw_portrait(
    traits: PortraitTraits, rng: np.random.Generator, size: int = 64, *, studio: bool = False
) -> Image.Image:
    """Return an image with a random pose, light, shirt and background (plain if `studio`)."""
    canvas = _sample_background(rng, max(192, 2 * size), studio)
    _draw_person(_PortraitCanvas(canvas, rng), traits, rng)
    canvas = canvas.resize((size, size), Image.Resampling.BICUBIC)
    pixels = np.asarray(canvas, dtype=np.float32)
    coordinates = np.linspace(-1, 1, size, dtype=np.float32)
    slope = rng.normal(0, 0.07, 2)
    light = rng.uniform(0.86, 1.04) + slope[0] * coordinates + slope[1] * coordinates[:, None]
    lit = pixels * light[..., None] * rng.normal(1, 0.02, 3) + _sample_texture(rng, size)
    return Image.fromarray(lit.round().clip(0, 255).astype(np.uint8))


def _interpolate_color(stops: Sequence[tuple[int, int, int]], position: float) -> Color:
    positions = np.linspace(0, 1, len(stops))
    return np.array(
        [np.interp(position, positions, channel) for channel in zip(*stops, strict=True)]
    )


def _sample_texture(rng: np.random.Generator, size: int) -> NDArray[np.float32]:
    """Faint mottling at three scales, which imitates skin, cloth and sensor grain."""
    total = np.zeros((size, size, 3), np.float32)
    strength = rng.uniform(0.4, 1.6)
    for grid_size, sigma in (8, 2.0), (16, 2.0), (32, 1.2):
        noise = rng.normal(0, sigma, (grid_size, grid_size, 1)) + rng.normal(
            0, sigma / 2, (grid_size, grid_size, 3)
        )
        coarse = Image.fromarray((128 + 8 * noise).round().clip(0, 255).astype(np.uint8))
        fine = np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC), dtype=np.float32)
        total += strength * (fine - 128) / 8
    return total


def _sample_background(rng: np.random.Generator, size: int, studio: bool) -> Image.Image:
    base = rng.uniform(50, 90) if studio else rng.uniform(90, 200) + rng.normal(0, 24, 3)
    grid_size = int(rng.integers(2, 4 if studio else 7))
    field = (
        base
        + rng.normal(0, 12, (grid_size, grid_size, 1))
        + rng.normal(0, 6, (grid_size, grid_size, 3))
    )
    background = Image.fromarray(field.clip(0, 255).astype(np.uint8)).resize((48, 48))
    for _ in range(0 if studio else int(rng.integers(4))):
        left, top = rng.integers(-8, 44, 2).tolist()
        width, height = rng.integers(3, 30, 2).tolist()
        fill = _round_color(base + rng.normal(0, 20) + rng.normal(0, 8, 3))
        ImageDraw.Draw(background).rectangle((left, top, left + width, top + height), fill)
    return background.filter(ImageFilter.GaussianBlur(0.7)).resize(
        (size, size), Image.Resampling.BILINEAR
    )


def _round_color(color: Color) -> tuple[int, ...]:
    return tuple(color.clip(0, 255).astype(int).tolist())


class _PortraitCanvas:
    """Draws in the head's own frame: the origin is mid-face and the photo is about 1 across."""

    def __init__(self, canvas: Image.Image, rng: np.random.Generator) -> None:
        self.draw = ImageDraw.Draw(canvas)
        self.scale = canvas.width * rng.uniform(0.95, 1.15)
        self.rotation = np.exp(1j * rng.normal(0, 0.07))
        self.origin = canvas.width * complex(*(0.5 + rng.uniform(-0.04, 0.04, 2)))

    def _transform_points(self, points: NDArray[np.complex128]) -> list[float]:
        placed = self.origin + self.scale * self.rotation * points
        return list(placed.view(np.float64).tolist())

    def fill_polygon(self, points: NDArray[np.complex128], color: Color) -> None:
        self.draw.polygon(self._transform_points(points), _round_color(color))

    def draw_line(self, points: NDArray[np.complex128], color: Color, width: float) -> None:
        self.draw.line(
            self._transform_points(points), _round_color(color), round(width * self.scale), "curve"
        )


def _make_arc(
    x: float, y: float, rx: float, ry: float, start: float = 0, end: float = 1, power: float = 1
) -> NDArray[np.complex128]:
    """An arc, in turns clockwise from three o'clock; a power under 1 makes it squarer."""
    angle = 2 * np.pi * np.linspace(start, end, 21)
    cos, sin = (np.sign(v) * np.abs(v) ** power for v in (np.cos(angle), np.sin(angle)))
    return np.asarray(x + rx * cos + 1j * (y + ry * sin), dtype=np.complex128)


def _draw_person(canvas: _PortraitCanvas, traits: PortraitTraits, rng: np.random.Generator) -> None:
    skin = _interpolate_color(_SKINS, traits.skin) + (traits.blush - 0.5) * np.array([8, -14, -8])
    hair = _interpolate_color(_HAIRS, traits.hair_color)
    face_half_width = 0.21 + 0.07 * traits.face_width
    hair_half_width = face_half_width + 0.015 + 0.07 * traits.hair_volume
    crown = _make_arc(0, -0.08, hair_half_width, 0.27 + 0.06 * traits.hair_volume, 0.5, 1)
    hair_drop = 0.04 + 0.6 * max(traits.hair_length - 0.3, 0)
    canvas.fill_polygon(
        np.concatenate([crown, _make_arc(0, -0.08, hair_half_width, hair_drop, 0, 0.5, 0.5)]),
        hair * 0.88,
    )
    canvas.fill_polygon(_make_arc(0, 0.62, 0.46, 0.26), rng.uniform(60, 190) + rng.normal(0, 36, 3))
    canvas.fill_polygon(_make_arc(0, 0.3, 0.11, 0.16, power=0.7), skin * 0.82)
    for side in -1, 1:
        canvas.fill_polygon(_make_arc(side * face_half_width, 0.02, 0.035, 0.06), skin * 0.9)

    yaw = rng.uniform(-0.025, 0.025)
    squareness = 1.15 - 0.5 * traits.jaw
    for shrink, shade in (1, 0.9), (0.92, 0.95), (0.8, 1):
        x, rx, ry = 4 * yaw * (1 - shrink), face_half_width * shrink, 0.32 * shrink
        outline = [_make_arc(x, 0, rx, ry, 0.5, 1), _make_arc(x, 0, rx, ry, 0, 0.5, squareness)]
        canvas.fill_polygon(np.concatenate(outline), skin * shade)
    if traits.beard > 0.7:
        chin = _make_arc(
            0, 0.05, face_half_width, 0.28 + 0.2 * (traits.beard - 0.7), 0, 0.5, squareness
        )
        cheeks = np.array(
            [-face_half_width + 0.05j, yaw - 0.12 + 0.14j, yaw + 0.12j, yaw + 0.12 + 0.14j]
        )
        canvas.fill_polygon(np.concatenate([chin, cheeks]), 0.8 * hair + 0.15 * skin)

    brow_line = -0.15 - 0.1 * traits.hairline
    part = (traits.parting - 0.5) * 1.4 * face_half_width
    fringe = [
        face_half_width - 0.04j,
        0.75 * face_half_width + 1j * (brow_line + 0.02),
        part + 1j * (brow_line - 0.04),
    ]
    fringe += [-0.75 * face_half_width + 1j * (brow_line + 0.02), -face_half_width - 0.04j]
    canvas.fill_polygon(np.concatenate([crown, np.array(fringe)]), hair)
    for _ in range(5):
        scale, start = rng.uniform(0.8, 0.97), rng.uniform(0.55, 0.8)
        strand = _make_arc(0, -0.08, hair_half_width * scale, 0.28 * scale, start, start + 0.15)
        canvas.draw_line(strand, hair * rng.uniform(0.85, 1.1) + 6, 0.014)
    _draw_features(canvas, traits, rng, yaw, skin, hair)


def _draw_features(
    canvas: _PortraitCanvas,
    traits: PortraitTraits,
    rng: np.random.Generator,
    yaw: float,
    skin: Color,
    hair: Color,
) -> None:
    gap, eye = 0.088 + 0.04 * traits.eye_gap, 0.044 + 0.022 * traits.eye_size
    gaze, glasses_color = rng.uniform(-0.008, 0.008), np.array([40.0, 36, 44])
    for side in -1, 1:
        x = yaw + side * gap
        canvas.fill_polygon(_make_arc(x, -0.03, eye, 0.6 * eye), np.array([232.0, 228, 224]))
        canvas.fill_polygon(
            _make_arc(x + gaze, -0.03, 0.56 * eye, 0.58 * eye),
            _interpolate_color(_IRISES, traits.eye_color),
        )
        canvas.fill_polygon(_make_arc(x + gaze, -0.03, 0.24 * eye, 0.24 * eye), glasses_color / 2)
        canvas.draw_line(_make_arc(x, -0.03, eye, 0.6 * eye, 0.5, 1), skin * 0.45, 0.01)
        canvas.draw_line(
            _make_arc(x, -0.085, 0.066, 0.028, 0.56, 0.94), hair * 0.7, 0.012 + 0.022 * traits.brows
        )
        if traits.glasses > 0.7:
            canvas.draw_line(
                _make_arc(x, -0.025, gap - 0.012, 0.068, power=3 - 2.6 * traits.glasses),
                glasses_color,
                0.016,
            )
    if traits.glasses > 0.7:
        canvas.draw_line(np.array([yaw - 0.02 - 0.04j, yaw + 0.02 - 0.04j]), glasses_color, 0.016)

    nose = 0.026 + 0.03 * traits.nose
    canvas.fill_polygon(_make_arc(1.4 * yaw, 0.09, nose, 0.024), skin * 0.76)
    canvas.fill_polygon(_make_arc(1.5 * yaw, 0.05, 0.55 * nose, 0.05), skin * 1.04)
    mouth, smile = 0.06 + 0.05 * traits.mouth, rng.random()
    lips = skin * np.array([0.86, 0.52, 0.56])
    canvas.fill_polygon(_make_arc(yaw, 0.18, mouth, 0.03 + 0.025 * smile, 0, 0.5), lips)
    canvas.fill_polygon(_make_arc(yaw, 0.182, mouth, 0.02 - 0.012 * smile, 0.5, 1), lips * 0.85)
    if smile > 0.6:
        canvas.fill_polygon(
            _make_arc(yaw, 0.183, 0.72 * mouth, 0.022, 0, 0.5), np.array([232.0, 228, 220])
        )
