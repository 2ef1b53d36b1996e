"""Pair each clean image with its protected copy, and validate the inputs of an audit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from metacloak.cache import compute_digest
from metacloak.errors import InputError
from metacloak.files import is_inside_directory, normalize_filename
from metacloak.imaging.discovery import ImageSet, ImageSources, Skipped, read_labeled_image_set
from metacloak.imaging.name_matching import NAME_RULE, match_copies
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS, make_output_names
from metacloak.protection.output_records import read_output_record
from metacloak.protection.verification import is_same_image

MIN_IMAGE_COUNT = 3


@dataclass(frozen=True)
class PairedImages:
    """`protected[i]` is the cloaked copy of `clean[i]`."""

    clean: list[InputImage]
    protected: list[InputImage]
    references: list[InputImage]
    held_out: bool
    """False if the clean images are also the references."""
    skipped: list[Skipped]


def read_paired_images(
    clean: ImageSources,
    protected: ImageSources,
    reference: ImageSources | None,
    output_directory: Path | None,
) -> PairedImages:
    """Read and pair the images of an audit.

    Args:
        clean: The originals.
        protected: Their protected copies.
        reference: Other images of the subject, or None to score against `clean`.
        output_directory: The report's directory, which must be apart from the inputs, or None.

    Raises:
        InputError: If an image cannot be read or paired, or there are too few.
    """
    clean_set = read_labeled_image_set(clean, "clean")
    protected_set = read_labeled_image_set(protected, "protected")
    reference_set = (
        ImageSet() if reference is None else read_labeled_image_set(reference, "reference")
    )
    image_sets = clean_set, protected_set, reference_set
    if output_directory:
        validate_report_directory(output_directory, image_sets, protected_set.paths)

    originals, copies = _pair_images(clean_set, protected_set)
    if len(originals) < MIN_IMAGE_COUNT:
        raise InputError(
            f"An audit needs at least {MIN_IMAGE_COUNT} photos of the subject, "
            f"got {len(originals)}."
        )
    _validate_references(reference_set.images, clean_set.images + copies)
    return PairedImages(
        clean=originals,
        protected=copies,
        references=reference_set.images or originals,
        held_out=reference is not None,
        skipped=[item for image_set in image_sets for item in image_set.skipped],
    )


def validate_report_directory(
    output_directory: Path, image_sets: Iterable[ImageSet], protected_paths: Iterable[Path | None]
) -> None:
    """Raise `InputError` if a report, which contains the originals, could be posted by accident.

    Args:
        output_directory: The report's directory.
        image_sets: All inputs. None of them may be directly in `output_directory`.
        protected_paths: The files to be posted. `output_directory` may not be in their directories.
    """
    hint = "Choose another `output`."
    for path in protected_paths:
        if path and is_inside_directory(path.parent, output_directory / "report.html"):
            raise InputError(
                f"The report contains the originals, so it cannot be written into {path.parent}, "
                "which contains the protected photos.",
                hint=hint,
            )
    for path in (path for image_set in image_sets for path in image_set.paths):
        if path and output_directory.exists() and path.parent.samefile(output_directory):
            raise InputError(
                f"The output directory {output_directory} contains the input {path}.", hint=hint
            )


def _validate_references(references: list[InputImage], training_images: list[InputImage]) -> None:
    if not references:
        return
    training_digests = {compute_digest(image.load_pixels()) for image in training_images}
    for image in references:
        if compute_digest(image.load_pixels()) in training_digests:
            raise InputError(
                f"The reference {image.name} is also a training photo.",
                hint="Give other photos of the subject as `reference`, or omit it.",
            )


def _pair_images(clean: ImageSet, protected: ImageSet) -> tuple[list[InputImage], list[InputImage]]:
    """Pair by output record, then by name. If any image has no path, pair by position."""
    has_paths = all(clean.paths + protected.paths)
    originals = _index_by_output_name(clean, has_paths)
    copies = _rename_by_output_record(originals, _index_by_output_name(protected, has_paths))
    paired = {name: copies.pop(name) for name in originals if name in copies}
    problems = []
    unpaired_names = [name for name in originals if name not in paired]
    for name, matches in match_copies(unpaired_names, list(copies)).items():
        if len(matches) == 1:
            paired[name] = copies.pop(matches[0])
        else:
            count = "several protected copies" if matches else "no protected copy"
            problems.append(f"{originals[name].name} has {count}.")
    problems += [f"{image.name} has no clean original." for image in copies.values()]
    if problems and has_paths:
        problems.append(NAME_RULE)

    for name, copy in paired.items():
        originals[name] = _convert_like_copy(originals[name], copy)
        if mismatch := _describe_mismatch(originals[name], copy):
            problems.append(mismatch)
    if problems:
        raise InputError("\n".join(["The clean and protected photos do not match.", *problems]))
    return list(originals.values()), [paired[name] for name in originals]


def _index_by_output_name(image_set: ImageSet, has_paths: bool) -> dict[str, InputImage]:
    """Return the images by the normalized names that `protect` gives their outputs."""
    names = make_output_names(image_set.paths if has_paths else [None] * len(image_set.paths))
    return dict(zip(map(normalize_filename, names), image_set.images, strict=True))


def _rename_by_output_record(
    originals: Mapping[str, InputImage], copies: Mapping[str, InputImage]
) -> dict[str, InputImage]:
    """Return `copies`, each under the name of the original that its output record identifies."""
    digests = {
        name: {image.digest, compute_digest(image.load_pixels())}
        for name, image in originals.items()
    }
    renamed = {}
    for name, copy in copies.items():
        record = read_output_record(copy.content) if isinstance(copy.content, bytes) else None
        recorded_digests = {record.pixel_digest, record.photo} if record else set()
        sources = [source for source in originals if digests[source] & recorded_digests]
        renamed[sources[0] if sources and name not in sources else name] = copy
    has_collision = len(renamed) < len(copies)
    return dict(copies) if has_collision else renamed


def _convert_like_copy(original: InputImage, copy: InputImage) -> InputImage:
    """Return `original` resized and flattened as `protect` did for `copy`."""
    if original.is_cloaked or not copy.is_cloaked:
        return original
    output_format = FORMATS["png" if copy.load_pixels().has_transparency_data else "jpeg"]
    return original.prepare_for_output(max(copy.size), output_format)


def _describe_mismatch(original: InputImage, copy: InputImage) -> str | None:
    if copy.size != original.size:
        copy_size, original_size = ("{} x {} px".format(*image.size) for image in (copy, original))
        return f"{copy.name} is {copy_size}, but {original.name} is {original_size}."
    if original.is_cloaked and not copy.is_cloaked:
        return f"{original.name} is cloaked. Give the clean photos first."
    if not is_same_image(original.load_pixels(), copy.load_pixels()):
        return f"{copy.name} does not show the same image as {original.name}."
    return None
