"""Split one subject's images into training images, references and extra clean images."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from metacloak.benchmarking.dataset_layouts import TRAINING_SET_NAME, SubjectSource
from metacloak.cache import compute_digest
from metacloak.errors import InputError
from metacloak.files import normalize_filename
from metacloak.imaging.discovery import list_image_paths, read_labeled_image_set
from metacloak.imaging.reader import InputImage, TransparentImageError

IMAGES_PER_SPLIT = 4
MAX_IMAGE_COUNT = 3 * IMAGES_PER_SPLIT


class ImageSplits(NamedTuple):
    """The fields of the same names in `Subject`."""

    training_images: list[InputImage]
    references: list[InputImage]
    extra_images: list[InputImage]


def read_splits(source: SubjectSource, min_image_count: int, seed: int) -> ImageSplits | None:
    """Return a subject's predefined splits, or else random ones.

    Args:
        source: The subject's directory or image files.
        min_image_count: With fewer distinct images and no predefined splits, the result is None.
        seed: The seed of the random splits.
    """
    if isinstance(source, Path) and (source / TRAINING_SET_NAME).is_dir():
        return _read_predefined_splits(source)
    paths = list_image_paths(source) if isinstance(source, Path) else source
    if len(paths) < min_image_count:
        return None
    images = _sample_distinct_images(paths, seed)
    return split_images(images) if len(images) >= min_image_count else None


def split_images(images: list[InputImage]) -> ImageSplits:
    """Split `images` in order. There is always a reference, and a full extra split or none."""
    training_count = min(IMAGES_PER_SPLIT, len(images) - 1)
    references_end = 2 * IMAGES_PER_SPLIT
    extra_images = images[references_end:] if len(images) == MAX_IMAGE_COUNT else []
    return ImageSplits(images[:training_count], images[training_count:references_end], extra_images)


def shuffle_names(names: Iterable[str], *seed_parts: object) -> list[str]:
    """Return `names` in an order that depends only on each name and on `seed_parts`."""
    return sorted(names, key=lambda name: compute_digest(*seed_parts, normalize_filename(name)))


def _read_predefined_splits(directory: Path) -> ImageSplits:
    def read_set(name: str) -> list[InputImage]:
        return read_labeled_image_set(directory / name, name).images

    if (directory / "set_C").is_dir():
        splits = ImageSplits(read_set(TRAINING_SET_NAME), read_set("set_C"), read_set("set_A"))
    else:
        splits = ImageSplits(read_set(TRAINING_SET_NAME), read_set("set_A"), [])
    trained_images = splits.training_images + splits.extra_images
    trained_digests = {compute_digest(image.load_pixels()) for image in trained_images}
    for image in splits.references:
        if compute_digest(image.load_pixels()) in trained_digests:
            raise InputError(f"The reference {image.name} is also in a set that is trained on.")
    return splits


def _sample_distinct_images(paths: Sequence[Path], seed: int) -> list[InputImage]:
    """Read up to `MAX_IMAGE_COUNT` of `paths`, skipping duplicates and fully transparent images."""
    paths_by_name = {path.name: path for path in paths}
    images_by_digest: dict[str, InputImage] = {}
    for name in shuffle_names(paths_by_name, seed):
        try:
            image = InputImage(paths_by_name[name], str(paths_by_name[name]))
        except TransparentImageError:
            continue
        images_by_digest.setdefault(compute_digest(image.load_pixels()), image)
        if len(images_by_digest) == MAX_IMAGE_COUNT:
            break
    return list(images_by_digest.values())
