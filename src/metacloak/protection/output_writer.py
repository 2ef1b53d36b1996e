"""Encode, verify and write the outputs of one job, each with its record."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from metacloak.cache import get_cache_directory
from metacloak.imaging.containers import replace_metadata
from metacloak.imaging.distortion import Distortion, measure_distortion
from metacloak.imaging.metadata import read_fingerprint
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import write_image_file
from metacloak.protection.fingerprints import make_cloak_id, make_fingerprint
from metacloak.protection.inputs import ConfigDigests, PlannedImage, ProtectionJob
from metacloak.protection.lookup import ExistingCloak, Match
from metacloak.protection.output_paths import PlannedOutput
from metacloak.protection.output_records import OutputRecord, write_output_record
from metacloak.protection.results import FaceBox, Protected
from metacloak.protection.verification import has_encoded_perturbation, has_perturbation

logger = logging.getLogger(__name__)


class NewCloak(NamedTuple):
    """A protected image that is encoded and verified, but not yet in the output directory."""

    file: IO[bytes] | None
    """A temporary file with the encoded image, or None if it failed verification."""
    record: OutputRecord
    distortion: Distortion | None = None
    face_boxes: tuple[FaceBox, ...] = ()


class WrittenOutput(NamedTuple):
    protected: Protected
    record: OutputRecord


class OutputWriter:
    """Writes one output at a time. A method returns None for an image that fails verification.

    Attributes:
        cache_warning: Why a record could not be written, or None.
    """

    def __init__(self, job: ProtectionJob) -> None:
        self.cache_warning: str | None = None
        self._job, self._format = job, job.output_format

    def encode_cloak(
        self, original: Image.Image, protected: Image.Image, record: OutputRecord, file: IO[bytes]
    ) -> NewCloak:
        """Encode `protected` into `file`, and measure it against `original`. Keep `record`."""
        content = self._encode_verified(original, protected)
        if content is None:
            return NewCloak(None, record)
        file.write(content)
        decoded = self._format.decode(content) if self._format.is_lossy else protected
        return NewCloak(file, record, measure_distortion(original, decoded))

    def write_new_cloak(self, output: PlannedOutput, cloak: NewCloak) -> WrittenOutput | None:
        """Write `cloak` to the target of `output`."""
        if cloak.file is None:
            return None
        cloak.file.seek(0)
        record = _assign_record(cloak.record, output.item, self._job.digests)
        protected, record = self._write_output(output, cloak.file.read(), record)
        protected = replace(protected, distortion=cloak.distortion, face_boxes=cloak.face_boxes)
        return WrittenOutput(protected, record)

    def write_existing_cloak(
        self, output: PlannedOutput, cloak: ExistingCloak
    ) -> WrittenOutput | None:
        """Copy or convert the file of `cloak` to the target of `output`, unless it is there."""
        path, item = cloak.path, output.item
        assert path, "a missing file is never reusable"
        content = path.read_bytes()
        if path != item.source:  # restores a lost record, and adds the path of a moved file
            self._write_record(content, path, cloak.record)
        if cloak.match is Match.CONVERTIBLE:
            image = InputImage(path, str(path)).prepare_for_output(None, self._format)
            converted = self._encode_verified(item.image.load_pixels(), image.load_pixels())
            if converted is None:
                return None
            content = converted
        record = _assign_record(cloak.record, item, cloak.digests or self._job.digests)
        return self._write_output(output, content, record, path)

    def _encode_verified(self, original: Image.Image, protected: Image.Image) -> bytes | None:
        if not has_perturbation(original, protected):
            return None
        content = self._format.encode(protected)
        if self._format.is_lossy and not has_encoded_perturbation(original, content, self._format):
            return None
        return content

    def _write_output(
        self,
        output: PlannedOutput,
        encoded: bytes,
        record: OutputRecord,
        reused_path: Path | None = None,
    ) -> WrittenOutput:
        item, target = output.item, output.target
        record = record._replace(cloak_id=record.cloak_id or make_cloak_id(encoded))
        protected = Protected(item.source, target, item.image.size, record.faces)
        if target is None:
            return WrittenOutput(replace(protected, _image=self._format.decode(encoded)), record)
        content = replace_metadata(encoded, item.rights, make_fingerprint(encoded, record))
        keeps_legacy_file = not self._job.overwrite and not read_fingerprint(encoded)
        if reused_path == target and (content == encoded or keeps_legacy_file):
            return WrittenOutput(replace(protected, done_before=True), record)
        self._write_record(content, target, record)  # first, so that no file lacks a record
        path = write_image_file(content, target, output.may_replace)
        if path != target:
            self._write_record(content, path, record)
        logger.debug("Wrote %s from %s.", path, reused_path or item.image.name)
        return WrittenOutput(replace(protected, path=path, reused_from=reused_path), record)

    def _write_record(self, content: bytes, path: Path, record: OutputRecord) -> None:
        try:
            write_output_record(content, path, record)
        except OSError as error:
            self.cache_warning = (
                f"Cannot write output records to the cache {get_cache_directory()}: "
                f"{error.strerror}. The protected files identify themselves; run this command "
                "again with a writable cache before you protect the same photos into another "
                "directory."
            )


def _assign_record(
    record: OutputRecord, item: PlannedImage, digests: ConfigDigests
) -> OutputRecord:
    """Return `record` with the digests of the input `item` and of its cloak's config."""
    return record._replace(
        photo=item.image.digest,
        origin=digests.compute_file_origin(item.image.digest),
        pixel_digest=item.pixel_digest,
        pixel_origin=digests.compute_pixel_origin(item),
    )
