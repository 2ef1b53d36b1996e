"""The images of one subject under evaluation."""

from collections.abc import Sequence
from typing import NamedTuple

from metacloak.imaging.reader import InputImage


class Subject(NamedTuple):
    name: str
    class_name: str
    prompts: list[str]
    """The prompts with which victims are sampled."""
    training_images: Sequence[InputImage]
    """The images that are protected, and on which victims train."""
    references: Sequence[InputImage]
    """The images that generated images are scored against."""
    extra_images: Sequence[InputImage] = ()
    """Further clean images, for methods whose surrogates train on them."""
