"""The uploaded images of a session, and the files that were not added."""

from collections.abc import AsyncIterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from metacloak import InputError
from metacloak.files import make_unique_name, normalize_filename
from metacloak.web.temp_directory import remove_directory
from metacloak.web.uploads import MAX_FILE_BYTES, UploadedImage, receive_upload

ImageRole = Literal["input", "reference"]
MAX_TOTAL_BYTES = 2 * 10**9
MAX_IMAGE_COUNT = 200
LIMITS_TEXT = (
    f"Up to {MAX_IMAGE_COUNT} photos, {MAX_FILE_BYTES // 10**6} MB each "
    f"and {MAX_TOTAL_BYTES // 10**9} GB in all."
)
_ICLOUD_SUFFIX = ".icloud"


class Rejection(NamedTuple):
    """A file that was not added. `digest` is None if it could not be read."""

    role: ImageRole
    name: str
    message: str
    digest: str | None = None


class Duplicate(NamedTuple):
    """A file that was not added because `original` has the same content."""

    role: ImageRole
    name: str
    original: UploadedImage


class UploadStore:
    """Keeps private copies in `directory`. Each file ends up in exactly one of the four lists."""

    def __init__(self, directory: Path) -> None:
        self.inputs: list[UploadedImage] = []
        self.references: list[UploadedImage] = []
        self.rejections: list[Rejection] = []
        self.duplicates: list[Duplicate] = []
        self._directory = directory
        self._stems_by_digest: dict[str, str] = {}

    @property
    def images(self) -> list[UploadedImage]:
        return [*self.inputs, *self.references]

    def find_image(self, image_id: str) -> UploadedImage | None:
        """Return the input or reference with `image_id`, or None."""
        return next((image for image in self.images if image.id == image_id), None)

    async def receive_file(
        self, role: ImageRole, name: str, chunks: AsyncIterable[bytes]
    ) -> UploadedImage | None:
        """Store the file `name` from `chunks`. If it is rejected for `role`, return None."""
        if name.endswith(_ICLOUD_SUFFIX):
            name = name.removeprefix(".").removesuffix(_ICLOUD_SUFFIX)
            message = f"{name} is in iCloud, not on this computer. Download it, and add it again."
            self.add_rejection(Rejection(role, name, message))
            return None
        try:
            return await receive_upload(name, chunks, self._directory)
        except InputError as error:
            self.add_rejection(Rejection(role, name, error.message))
            return None

    def add_image(self, role: ImageRole, image: UploadedImage, *, is_locked: bool) -> bool:
        """Add `image` in `role` and return True, or delete it and record why.

        Args:
            role: Whether it is to be protected, or to be compared with.
            image: A result of `receive_file`.
            is_locked: Whether a run is in progress, which rejects it.
        """
        images = self.inputs if role == "input" else self.references
        original = next((other for other in images if other.digest == image.digest), None)
        reason = None if original else self._find_rejection_reason(role, image, is_locked)
        if original or reason:
            remove_directory(image.path.parent)
        if reason:
            self.add_rejection(Rejection(role, image.name, f"{image.name} {reason}", image.digest))
            return False
        self.rejections = [
            item
            for item in self.rejections
            if item.role != role or (item.name != image.name and item.digest != image.digest)
        ]
        if original:
            duplicate = Duplicate(role, image.name, original)
            if duplicate not in self.duplicates:
                self.duplicates.append(duplicate)
            return False
        images.append(self._assign_unique_stem(image) if role == "input" else image)
        images.sort(key=lambda other: (other.name, other.digest))
        return True

    def add_rejection(self, rejection: Rejection) -> None:
        """Record `rejection` once."""
        if rejection not in self.rejections:
            self.rejections.append(rejection)

    def remove_image(self, image: UploadedImage, *, keep_stem: bool) -> None:
        """Delete the copy of `image`. `keep_stem` reserves its name, which an output may have."""
        remove_directory(image.path.parent)
        self.duplicates = [item for item in self.duplicates if item.original != image]
        if image in self.references:
            self.references.remove(image)
            return
        self.inputs.remove(image)
        self.rejections = [item for item in self.rejections if item.digest != image.digest]
        if not keep_stem:
            del self._stems_by_digest[image.digest]

    def _find_rejection_reason(
        self, role: ImageRole, image: UploadedImage, is_locked: bool
    ) -> str | None:
        """Return a sentence without its subject, or None if `image` can be added."""
        if any(other.digest == image.digest for other in self.images):
            if role == "reference":
                return "is one of the photos to protect. A reference must be another photo."
            return "is a reference photo. Remove it from those to protect it."
        if role == "reference" and image.is_cloaked:
            return "is cloaked. A reference must be an original."
        total_bytes = image.byte_count + sum(other.byte_count for other in self.images)
        if len(self.images) >= MAX_IMAGE_COUNT or total_bytes > MAX_TOTAL_BYTES:
            return f"does not fit. {LIMITS_TEXT}"
        return "came after the run had started. Add it again later." if is_locked else None

    def _assign_unique_stem(self, image: UploadedImage) -> UploadedImage:
        """Rename the copy if its output name could collide, even with a removed image's."""
        if image.digest not in self._stems_by_digest:
            stem = image.path.stem
            used_stems = {normalize_filename(used) for used in self._stems_by_digest.values()}
            if normalize_filename(stem) in used_stems:
                stem = make_unique_name(stem, "", used_stems)
            self._stems_by_digest[image.digest] = stem
        path = image.path.with_stem(self._stems_by_digest[image.digest])
        return replace(image, path=image.path.rename(path))
