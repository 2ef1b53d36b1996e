"""Read the protected images that another tool made of a subject's training images."""

import math
from pathlib import Path

from metacloak.benchmarking.dataset_layouts import TRAINING_SET_NAME
from metacloak.errors import InputError
from metacloak.evaluation.subject import Subject
from metacloak.imaging.discovery import list_image_paths, read_labeled_image_set
from metacloak.imaging.name_matching import NAME_RULE, match_copies
from metacloak.imaging.reader import InputImage
from metacloak.protection.verification import is_same_image

_ASPECT_RATIO_TOLERANCE = 0.02


def read_protected_images(directory: Path, subject: Subject) -> list[InputImage]:
    """Return the copy of each training image of `subject`, from its subdirectory of `directory`."""
    subject_directory = directory / subject.name
    if not subject_directory.is_dir():
        raise InputError(f"{directory} has no subdirectory for the subject {subject.name}.")
    if (subject_directory / TRAINING_SET_NAME).is_dir():
        subject_directory /= TRAINING_SET_NAME
    paths_by_name = {path.name: path for path in list_image_paths(subject_directory)}
    original_names = [Path(image.name).name for image in subject.training_images]
    matches_by_name = match_copies(original_names, list(paths_by_name))
    copies = []
    for name, original in zip(original_names, subject.training_images, strict=True):
        matches = [paths_by_name[match] for match in matches_by_name[name]]
        if len(matches) != 1:
            raise InputError(
                f"Expected 1 copy of {name} in {subject_directory}, got {len(matches)}.",
                hint=NAME_RULE,
            )
        (copy,) = read_labeled_image_set(matches, "protected").images
        _verify_same_image(original, copy)
        copies.append(copy)
    return copies


def _verify_same_image(original: InputImage, copy: InputImage) -> None:
    """Raise `InputError` if `copy` shows something else. A cropped copy cannot be compared."""
    aspect_ratios = [width / height for width, height in (original.size, copy.size)]
    is_cropped = not math.isclose(*aspect_ratios, rel_tol=_ASPECT_RATIO_TOLERANCE)
    if not is_cropped and not is_same_image(original.load_pixels(), copy.load_pixels()):
        raise InputError(f"{copy.name} is not a copy of {original.name}: their contents differ.")
