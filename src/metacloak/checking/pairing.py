"""Pair each protected file with its original, and with the files that `protect` wrote for it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from metacloak.cache import compute_digest
from metacloak.errors import InputError
from metacloak.imaging.distortion import measure_psnr
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS
from metacloak.protection.lookup import find_recorded_file, has_intact_fingerprint
from metacloak.protection.output_records import OutputRecord, read_output_records
from metacloak.protection.verification import is_same_image

_THUMBNAIL_SIZE = 64, 64


@dataclass(frozen=True)
class WrittenFile:
    """An unmodified output of `protect`."""

    image: InputImage
    recognizer: str | None
    """As in `OutputRecord.recognizer`."""


@dataclass(frozen=True)
class ImagePair:
    """A protected file, which may be a copy from a site, and what it was made from."""

    original: InputImage
    protected: InputImage
    candidates: list[WrittenFile]
    """The cloaks of `original`. Only `protected` itself if that is an unmodified output."""
    has_missing_candidate: bool = False
    """Whether an output record names a further cloak of `original` whose file was not found."""

    @property
    def is_unmodified(self) -> bool:
        """Whether `protected` is one of `candidates`."""
        return any(file.image.digest == self.protected.digest for file in self.candidates)

    def get_cache_key_fields(self) -> list[object]:
        """Return all that determines the pair's result, which includes the names."""
        images = self.original, self.protected, *(file.image for file in self.candidates)
        return [
            [(image.name, image.digest) for image in images],
            [file.recognizer for file in self.candidates],
            self.has_missing_candidate,
        ]


class CheckInputs(NamedTuple):
    """The images of a check, and the warnings from reading them."""

    pairs: list[ImagePair]
    references: list[InputImage]
    warnings: list[str]


class _PixelSummary(NamedTuple):
    digest: str
    thumbnail: Image.Image


def read_opaque_pixels(image: InputImage) -> Image.Image:
    """Return `image` in RGB, with transparent areas on white."""
    return image.prepare_for_output(None, FORMATS["jpeg"]).load_pixels().convert("RGB")


def pair_images(
    clean: list[InputImage], protected: list[InputImage], written: list[InputImage]
) -> list[ImagePair]:
    """Return a pair for each protected image.

    Args:
        clean: The originals.
        protected: Outputs of `protect`, or resized and recompressed copies of those.
        written: Outputs that replace those which the output records locate.

    Raises:
        InputError: If an image has no original, or if `clean` and `protected` are swapped.
    """
    index = _OriginalIndex(clean)
    written_files = [(index.find_original(image), index.describe_file(image)) for image in written]
    pairs = []
    for image in protected:
        original = index.find_original(image)
        if index.is_swapped(original, image):
            raise InputError(
                f"The photos appear to be swapped: {original.name} is given as the clean photo, "
                "but is a protected one.",
                hint="Give the clean photos first.",
            )
        given_files = [file for source, file in written_files if source is original]
        if index.is_written(image):
            pairs.append(ImagePair(original, image, [index.describe_file(image)]))
        elif given_files:
            pairs.append(ImagePair(original, image, given_files))
        else:
            recorded_files, has_missing_file = index.find_written_files(original)
            pairs.append(ImagePair(original, image, recorded_files, has_missing_file))
    return pairs


class _OriginalIndex:
    """The clean images, and one snapshot of the output records."""

    def __init__(self, originals: list[InputImage]) -> None:
        self._originals, self._records = originals, read_output_records()
        self._get_summary = cache(_summarize_pixels)

    def find_original(self, image: InputImage) -> InputImage:
        """Return the original that the record of `image` names, or else the most similar one."""
        record = self._records.get(image.digest)
        for original in self._originals:
            if record and record.photo == original.digest:
                return original
        thumbnail = self._get_summary(image).thumbnail

        def measure_similarity(original: InputImage) -> float:
            psnr = measure_psnr(self._get_summary(original).thumbnail, thumbnail)
            return float("inf") if psnr is None else psnr

        nearest = max(self._originals, key=measure_similarity)
        if not is_same_image(self._get_summary(nearest).thumbnail, thumbnail):
            raise InputError(
                f"{image.name} does not show the same picture as any clean photo.",
                hint="A copy may be resized, recompressed or renamed, but not cropped, rotated or "
                "edited.",
            )
        return nearest

    def is_written(self, image: InputImage) -> bool:
        """Return whether `image` is an unmodified output. Editors can retain the marker alone."""
        if image.digest in self._records:
            return True
        return isinstance(image.content, bytes) and has_intact_fingerprint(image.content)

    def is_swapped(self, original: InputImage, protected: InputImage) -> bool:
        """Return whether `original` is a cloak, or only `protected` is a recorded original."""
        if self._find_records(original):
            return False
        return original.is_cloaked or bool(self._find_records(protected))

    def describe_file(self, image: InputImage) -> WrittenFile:
        """Return the output `image` with the recognizer that its record names."""
        return WrittenFile(image, self._records.get(image.digest, OutputRecord()).recognizer)

    def find_written_files(self, original: InputImage) -> tuple[list[WrittenFile], bool]:
        """Return the recorded cloaks of `original` that exist, and whether any other is missing."""
        records = self._find_records(original)
        paths: dict[str, Path] = {}
        for file_digest, record in records.items():
            path = find_recorded_file(file_digest, record)
            if path:
                paths[file_digest] = path
        found_ids = {records[digest].cloak_id or digest for digest in paths}
        all_ids = {record.cloak_id or digest for digest, record in records.items()}
        files = [self.describe_file(InputImage(path, str(path))) for path in paths.values()]
        return files, found_ids != all_ids

    def _find_records(self, original: InputImage) -> dict[str, OutputRecord]:
        pixel_digest = self._get_summary(original).digest
        return {
            file_digest: record
            for file_digest, record in self._records.items()
            if record.photo == original.digest or record.pixel_digest == pixel_digest
        }


def _summarize_pixels(image: InputImage) -> _PixelSummary:
    pixels = image.load_pixels()
    opaque = read_opaque_pixels(image) if pixels.has_transparency_data else pixels
    thumbnail = opaque.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX).convert("RGB")
    return _PixelSummary(compute_digest(pixels), thumbnail)
