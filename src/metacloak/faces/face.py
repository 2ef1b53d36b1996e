"""The result of face detection."""

from collections.abc import Iterable
from typing import NamedTuple


class Face(NamedTuple):
    """The center and side length of a square from brow to chin, in the image's pixels."""

    x: float
    y: float
    side: float
    landmarks: tuple[tuple[float, float], ...] = ()
    """Both eyes, the nose tip and both mouth corners, each pair from the image's left."""


def remove_overlapping_faces(candidates: Iterable[Face]) -> list[Face]:
    """Return the `candidates` that do not overlap an earlier one."""
    faces: list[Face] = []
    for candidate in candidates:
        if not any(_are_overlapping(candidate, face) for face in faces):
            faces.append(candidate)
    return faces


def _are_overlapping(a: Face, b: Face) -> bool:
    return max(abs(a.x - b.x), abs(a.y - b.y)) < max(a.side, b.side) / 2
