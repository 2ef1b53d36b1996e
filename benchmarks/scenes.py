"""A subject's portraits, as close-ups and as small parts of wider images."""

from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from metacloak.faces.haar import find_faces
from metacloak.imaging.discovery import read_image_set
from metacloak.mini.portraits import subject

SubjectId = int | Path
"""A generated subject's seed, or a directory with at least eight photos of one person."""
WIDE_SCENES = {"far": 1, "group": 2}
"""The number of people in each scene that has space around the subject."""
PORTRAIT_COUNT = 8


class SceneImage(NamedTuple):
    image: Image.Image
    crop_box: tuple[int, int, int, int] | None = None
    """The region that a trainer keeps if it crops to the subject's face."""


@cache
def load_portraits(subject_id: SubjectId, side_length: int) -> list[Image.Image]:
    """Return eight square images, in which the face has about two thirds of the height."""
    if isinstance(subject_id, int):
        return subject(subject_id, PORTRAIT_COUNT, side_length)
    images = (image.load_pixels().convert("RGB") for image in read_image_set(subject_id).images)
    crops = (_crop_to_face(image, side_length) for image in images)
    portraits = list(islice(filter(None, crops), PORTRAIT_COUNT))
    if len(portraits) < PORTRAIT_COUNT:
        raise SystemExit(
            f"Expected {PORTRAIT_COUNT} photos with a face in {subject_id}, found {len(portraits)}."
        )
    return portraits


def make_scene(subject_id: SubjectId, scene: str, resolution: int) -> list[SceneImage]:
    """Return four training images. `scene` is `close`, or a key of `WIDE_SCENES`."""
    if scene not in WIDE_SCENES:
        return [SceneImage(image) for image in load_portraits(subject_id, resolution)[:4]]
    side_length, seed = resolution * 3 // 2, subject_id if isinstance(subject_id, int) else 0
    rng, bystanders = np.random.default_rng(seed), subject(seed + 1000, 4, side_length)
    pairs = zip(load_portraits(subject_id, side_length)[:4], bystanders, strict=True)
    return [_compose_scene(pair[: WIDE_SCENES[scene]], rng) for pair in pairs]


def _compose_scene(portraits: tuple[Image.Image, ...], rng: np.random.Generator) -> SceneImage:
    """Paste `portraits` at random into a 4:3 image of twice their height."""
    side_length = portraits[0].width
    size = 8 * side_length // 3, 2 * side_length
    canvas = Image.fromarray(rng.integers(60, 200, (3, 4, 3), "B")).resize(size)
    column_width, boxes = size[0] // len(portraits), []
    for portrait, column in zip(portraits, rng.permutation(len(portraits)).tolist(), strict=True):
        offset, top = rng.integers([column_width - side_length + 1, side_length + 1]).tolist()
        left = column * column_width + offset
        boxes.append((left, top, left + side_length, top + side_length))
        canvas.paste(portrait, boxes[-1])
    return SceneImage(canvas, boxes[0])


def _crop_to_face(image: Image.Image, side_length: int) -> Image.Image | None:
    faces = find_faces(image)
    if not faces:
        return None
    face = max(faces, key=lambda face: face.side)
    width = int(min(1.5 * face.side, *image.size))
    left = int(np.clip(face.x - width / 2, 0, image.width - width))
    top = int(np.clip(face.y - width / 2, 0, image.height - width))
    box = left, top, left + width, top + width
    return image.resize((side_length, side_length), Image.Resampling.LANCZOS, box)
