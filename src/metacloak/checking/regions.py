"""Choose square regions around faces, and map faces into resized or cropped images."""

from collections.abc import Sequence

from metacloak.faces.face import Face

Box = tuple[int, int, int, int]


def transform_face(face: Face, scale: float, left: int = 0, top: int = 0) -> Face:
    """Return `face` in an image that is resized by `scale`, then cropped at (`left`, `top`)."""
    center, *landmarks = (
        (x * scale - left, y * scale - top) for x, y in [(face.x, face.y), *face.landmarks]
    )
    return Face(*center, face.side * scale, tuple(landmarks))


def choose_box(size: tuple[int, int], side: int, faces: Sequence[Face]) -> Box:
    """Return a box of at most `side` in `size`: on all `faces`, the largest one, or the center."""
    center_x, center_y = size[0] / 2, size[1] / 2
    if faces:
        largest = max(faces, key=lambda face: face.side)
        xs, ys = [face.x for face in faces], [face.y for face in faces]
        if max(max(xs) - min(xs), max(ys) - min(ys)) + largest.side <= side:
            center_x, center_y = (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2
        else:
            center_x, center_y = largest.x, largest.y
    width, height = min(side, size[0]), min(side, size[1])
    left = min(max(round(center_x - width / 2), 0), size[0] - width)
    top = min(max(round(center_y - height / 2), 0), size[1] - height)
    return left, top, left + width, top + height
