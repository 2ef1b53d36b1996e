"""Split a large image set into batches, so that main memory does not grow with the set."""

from collections.abc import Sequence

MAX_BATCH_SIZE = 20
_MAX_BATCH_AREA = 36
"""The sum of a batch's aspect ratios, which is its perturbations' area in training images."""


def split_into_batches(sizes: Sequence[tuple[int, int]]) -> list[slice]:
    """Return consecutive slices of the images with these `sizes`. Each is optimized together."""
    batches, start_index, area = [], 0, 0.0
    for index, size in enumerate(sizes):
        aspect_ratio = max(size) / min(size)
        if index - start_index == MAX_BATCH_SIZE or area + aspect_ratio > _MAX_BATCH_AREA:
            batches.append(slice(start_index, index))
            start_index, area = index, 0.0
        area += aspect_ratio
    if sizes:
        batches.append(slice(start_index, len(sizes)))
    return batches
